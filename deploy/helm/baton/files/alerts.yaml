# The job label tells clusters apart: scrape all services of one cluster under one job.
groups:
  - name: baton
    rules:
      - alert: BatonCacheNearlyFull
        expr: baton_kv_cache_used_bytes / (baton_kv_cache_total_bytes > 0) > 0.9
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "The KV cache of {{ $labels.role }} worker {{ $labels.instance }} is {{ $value | humanizePercentage }} full"

      - alert: BatonHandlesExpiring
        expr: sum by (job) (rate(baton_expired_handles_total[5m])) > 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "KV handles of {{ $labels.job }} keep expiring unread"

      - alert: BatonRecomputationRising
        expr: >-
          sum by (job) (rate(baton_recomputed_tokens_total[5m]))
          / sum by (job) (rate(baton_prompt_tokens_total[5m]) - rate(baton_flex_prompt_tokens_total[5m])) > 0.05
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.job }} computes {{ $value | humanizePercentage }} of its prompt tokens twice"

      - alert: BatonRoleHasNoWorkers
        # A cluster needs only one role, so the other is missed only if it has had a worker.
        expr: >-
          max by (job, role) (baton_workers{state=~"ready|sleeping|loading"}) == 0
          and max by (job, role) (max_over_time(baton_workers[1h])) > 0
          unless on (job) max by (job, model) (baton_awaited_model_in_use) == 0
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.job }} has no {{ $labels.role }} worker"

      - alert: BatonNoRouters
        expr: count by (job) (baton_kv_cache_total_bytes) unless count by (job) (baton_active_requests)
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.job }} has workers but no router"

      - alert: BatonTargetsMissed
        # Among a few requests, a slow one or two are a large share.
        expr: >-
          sum by (job, target) (rate(baton_targets_missed_total[5m]))
          / on (job) group_left () sum by (job) (rate(baton_requests_total[5m])) > 0.1
          and sum by (job, target) (increase(baton_targets_missed_total[5m])) >= 10
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "{{ $value | humanizePercentage }} of requests to {{ $labels.job }} miss the {{ $labels.target }} target"

      - alert: BatonRequestsFailing
        expr: >-
          sum by (job) (rate(baton_requests_total{outcome="failed"}[5m]))
          / sum by (job) (rate(baton_requests_total[5m])) > 0.01
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "{{ $value | humanizePercentage }} of requests to {{ $labels.job }} fail"

      - alert: BatonModelHasNoWorkers
        # A model that has scaled to zero is missed only while it has requests.
        expr: >-
          sum by (job, model) (baton_model_workers{state=~"ready|sleeping|loading"}) == 0
          unless on (job, model) max by (job, model) (baton_awaited_model_in_use) == 0
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: "No worker of {{ $labels.job }} serves {{ $labels.model }}"

      - alert: BatonModelNotLoading
        # The chart's startupSeconds. A first start, or waking from sleep, may take that long.
        expr: >-
          sum by (job, model) (baton_model_workers{state=~"ready|sleeping"}) == 0
          unless on (job, model) max by (job, model) (baton_awaited_model_in_use) == 0
        for: 30m
        labels: {severity: critical}
        annotations:
          summary: "No worker of {{ $labels.job }} has finished loading {{ $labels.model }}"

      - alert: BatonKeysFileNotLoading
        expr: count by (job) (baton_keys_file_ok == 0)
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: "The keys file does not load for {{ $value }} of the routers of {{ $labels.job }}, which keep the old keys"

      - alert: BatonRedisAway
        expr: count by (job) (baton_redis_up == 0)
        for: 1m
        labels: {severity: warning}
        annotations:
          summary: "Redis is away for {{ $value }} of the routers of {{ $labels.job }}"
