{{- $autoscaler := .Values.autoscaler }}
{{- $job := $autoscaler.job | default (printf "%s/%s" .Release.Namespace (include "baton.name" .)) }}
{{- range $role := list "router" "context" "generation" }}
{{- $scaling := (get $.Values $role).autoscaling }}
{{- $name := printf "%s-%s" (include "baton.name" $) $role }}
{{- if $scaling.enabled }}
{{- if gt (int $scaling.minReplicas) (int $scaling.maxReplicas) }}
{{- fail (printf "%s.autoscaling.minReplicas is above maxReplicas" $role) }}
{{- end }}
---
{{- if and (ne $role "router") (eq $autoscaler.kind "keda") }}
{{- if not (or $autoscaler.job $.Values.monitoring.podMonitor) }}
{{- fail "KEDA reads Prometheus: set monitoring.podMonitor, or autoscaler.job if you scrape Baton yourself" }}
{{- end }}
{{- $workers := printf "{job=%q, role=%q}" $job $role }}
apiVersion: keda.sh/v1alpha1
kind: ScaledObject
metadata:
  name: {{ $name }}
  labels:
    {{- include "baton.labels" $ | nindent 4 }}
spec:
  scaleTargetRef: {apiVersion: apps/v1, kind: Deployment, name: {{ $name }}}
  minReplicaCount: {{ int $scaling.minReplicas }}
  maxReplicaCount: {{ int $scaling.maxReplicas }}
  advanced:
    horizontalPodAutoscalerConfig:
      behavior:
        scaleDown: {stabilizationWindowSeconds: {{ int $autoscaler.scaleDownSeconds }}}
  triggers:
    - type: prometheus
      metricType: AverageValue
      metadata:
        serverAddress: {{ quote $autoscaler.prometheusUrl }}
        {{- if eq $role "context" }}
        query: 'sum(avg_over_time(baton_queued_prefill_seconds{{ $workers }}[1m]))'
        {{- else }}
        query: 'sum(baton_kv_cache_used_bytes{{ $workers }} / (baton_kv_cache_total_bytes > 0))'
        {{- end }}
        threshold: {{ quote $scaling.target }}
        # Missing series are an error, not an idle fleet to shrink.
        ignoreNullValues: "false"
{{- else }}
apiVersion: autoscaling/v2
kind: HorizontalPodAutoscaler
metadata:
  name: {{ $name }}
  labels:
    {{- include "baton.labels" $ | nindent 4 }}
spec:
  scaleTargetRef: {apiVersion: apps/v1, kind: Deployment, name: {{ $name }}}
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
        metric: {name: {{ eq $role "context" | ternary "baton_queued_prefill_seconds" "baton_kv_cache_usage" }}}
        target: {type: AverageValue, averageValue: {{ mulf $scaling.target 1000 | int }}m}
    {{- end }}
{{- end }}
{{- end }}
{{- end }}
