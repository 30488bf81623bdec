{{- $autoscaler := .Values.autoscaler }}
{{- $job := $autoscaler.job | default (printf "%s/%s" .Release.Namespace (include "baton.name" .)) }}
{{- range $group := include "baton.groups" . | fromYamlArray }}
{{- $role := $group.role }}
{{- $scaling := $group.values.autoscaling }}
{{- $name := printf "%s-%s" (include "baton.name" $) $group.name }}
{{- $gauge := eq $role "context" | ternary "baton_queued_prefill_seconds" "" }}
{{- if $group.pooling }}{{ $gauge = "baton_reserved_room_ratio" }}{{ end }}
{{- $queueTarget := $scaling.queueTarget | default 4 }}
{{- if $scaling.enabled }}
{{- if gt (int $scaling.minReplicas) (int $scaling.maxReplicas) }}
{{- fail (printf "%s.autoscaling.minReplicas is above maxReplicas" $group.name) }}
{{- end }}
{{- $toZero := eq (int $scaling.minReplicas) 0 }}
{{- if and $toZero (or (eq $role "router") (ne $autoscaler.kind "keda")) }}
{{- fail (printf "%s.autoscaling.minReplicas may be 0 only for workers, with autoscaler.kind keda" $group.name) }}
{{- end }}
---
{{- if and (ne $role "router") (eq $autoscaler.kind "keda") }}
{{- if not (or $autoscaler.job $.Values.monitoring.podMonitor) }}
{{- fail "KEDA reads Prometheus: set monitoring.podMonitor, or autoscaler.job if you scrape Baton yourself" }}
{{- end }}
{{- $workers := printf "{job=%q, role=%q}" $job $role }}
{{- $ofModel := empty $.Values.models | ternary "" (printf " and on (instance) baton_worker_info{job=%q, model=%q}" $job $group.model) }}
apiVersion: keda.sh/v1alpha1
kind: ScaledObject
metadata:
  name: {{ $name }}
  labels:
    {{- include "baton.labels" $ | nindent 4 }}
spec:
  scaleTargetRef: {apiVersion: {{ $group.apiVersion }}, kind: {{ $group.kind }}, name: {{ $name }}}
  minReplicaCount: {{ int $scaling.minReplicas }}
  maxReplicaCount: {{ int $scaling.maxReplicas }}
  {{- if $toZero }}
  pollingInterval: 5
  cooldownPeriod: {{ int $autoscaler.scaleDownSeconds }}
  {{- end }}
  advanced:
    horizontalPodAutoscalerConfig:
      behavior:
        scaleDown: {stabilizationWindowSeconds: {{ int $autoscaler.scaleDownSeconds }}}
  # The queries add up all workers, and a replica has one for each data-parallel rank.
  triggers:
    - type: prometheus
      metricType: AverageValue
      metadata:
        serverAddress: {{ quote $autoscaler.prometheusUrl }}
        {{- if $gauge }}
        query: {{ printf "sum(avg_over_time(%s%s[1m])%s)" $gauge $workers $ofModel | quote }}
        {{- else }}
        query: {{ printf "sum(baton_kv_cache_used_bytes%s / (baton_kv_cache_total_bytes > 0)%s)" $workers $ofModel | quote }}
        {{- end }}
        threshold: {{ mulf $scaling.target $group.workers | quote }}
        # Missing series are an error, not an idle fleet to shrink, unless it may have no worker at all.
        ignoreNullValues: {{ quote $toZero }}
    # A worker can have no room for a further stream while its cache is nearly empty.
    - type: prometheus
      metricType: AverageValue
      metadata:
        serverAddress: {{ quote $autoscaler.prometheusUrl }}
        {{- $queued := printf "avg_over_time(baton_model_queued_requests{job=%q}[1m])" $job }}
        query: {{ printf "sum(%s and on (instance, model) baton_model_info{job=%q, source=%q})" $queued $job $group.model | quote }}
        threshold: {{ mulf $queueTarget $group.workers | quote }}
        ignoreNullValues: "false"
    {{- if $toZero }}
    # This keeps one worker for requests that are too short, or too few, to show in the other two.
    - type: prometheus
      metricType: AverageValue
      metadata:
        serverAddress: {{ quote $autoscaler.prometheusUrl }}
        query: {{ printf "max(baton_awaited_model_in_use{job=%q, source=%q})" $job $group.model | quote }}
        threshold: "1"
        ignoreNullValues: "false"
    {{- end }}
{{- else }}
apiVersion: autoscaling/v2
kind: HorizontalPodAutoscaler
metadata:
  name: {{ $name }}
  labels:
    {{- include "baton.labels" $ | nindent 4 }}
spec:
  scaleTargetRef: {apiVersion: {{ $group.apiVersion }}, kind: {{ $group.kind }}, name: {{ $name }}}
  minReplicas: {{ int $scaling.minReplicas }}
  maxReplicas: {{ int $scaling.maxReplicas }}
  behavior:
    scaleDown: {stabilizationWindowSeconds: {{ int $autoscaler.scaleDownSeconds }}}
  metrics:
    {{- if eq $role "router" }}
    - type: Resource
      resource:
        name: cpu
        target: {type: Utilization, averageUtilization: {{ mulf $scaling.target 100 | int }}}
    {{- else }}
    - type: Pods
      pods:
        metric: {name: {{ $gauge | default "baton_kv_cache_usage" }}}
        target: {type: AverageValue, averageValue: {{ mulf $scaling.target 1000 | int }}m}
    - type: Pods
      pods:
        metric: {name: baton_queued_requests_per_worker}
        target: {type: AverageValue, averageValue: {{ mulf $queueTarget 1000 | int }}m}
    {{- end }}
{{- end }}
{{- end }}
{{- end }}
