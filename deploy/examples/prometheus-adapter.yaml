# Values for the prometheus-adapter chart, not for Baton's: the pod metrics that `autoscaler.kind: hpa` reads.
rules:
  custom:
    - name: {as: baton_queued_prefill_seconds}
      seriesQuery: baton_queued_prefill_seconds{namespace!="", pod!=""}
      metricsQuery: max by (<<.GroupBy>>) (avg_over_time(baton_queued_prefill_seconds{<<.LabelMatchers>>}[1m]))
      resources: &pods
        overrides:
          namespace: {resource: namespace}
          pod: {resource: pod}
    - name: {as: baton_kv_cache_usage}
      seriesQuery: baton_kv_cache_used_bytes{namespace!="", pod!=""}
      metricsQuery: max by (<<.GroupBy>>) (baton_kv_cache_used_bytes{<<.LabelMatchers>>} / (baton_kv_cache_total_bytes > 0))
      resources: *pods
    - name: {as: baton_reserved_room_ratio}
      seriesQuery: baton_reserved_room_ratio{namespace!="", pod!=""}
      metricsQuery: max by (<<.GroupBy>>) (avg_over_time(baton_reserved_room_ratio{<<.LabelMatchers>>}[1m]))
      resources: *pods
    # What waits in the routers for a pod's model, shared among the pods of that model and role.
    - name: {as: baton_queued_requests_per_worker}
      seriesQuery: baton_worker_info{namespace!="", pod!=""}
      metricsQuery: >-
        max by (<<.GroupBy>>) (
          baton_worker_info{<<.LabelMatchers>>}
          / on (job, model, role) group_left () count by (job, model, role) (baton_worker_info)
          * on (job, model) group_left () sum by (job, model) (label_replace(
            avg_over_time(baton_model_queued_requests[1m]) * on (job, instance, model) group_right () baton_model_info,
            "model", "$1", "source", "(.*)"
          ))
        )
      resources: *pods
