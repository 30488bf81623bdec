{{- $monitoring := .Values.monitoring }}
{{- $labels := merge (include "baton.labels" . | fromYaml) $monitoring.labels }}
{{- if $monitoring.podMonitor }}
---
apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata:
  name: {{ include "baton.name" . }}
  labels:
    {{- toYaml $labels | nindent 4 }}
spec:
  selector:
    {{- include "baton.componentSelector" (list . "router" "context" "generation" "further-worker") | nindent 4 }}
  podMetricsEndpoints:
    {{- $adminKey := include "baton.secretSource" (list . "admin-key") | fromYaml }}
    {{- /* The operator drops a PodMonitor whose key is missing. */}}
    {{- if and $adminKey.optional (not (dig "data" "admin-key" "" (lookup "v1" "Secret" .Release.Namespace $adminKey.name))) }}
    {{- $adminKey = dict }}
    {{- end }}
    {{- range until (int .Values.router.processes) }}
    - port: metrics-{{ . }}
      interval: {{ $monitoring.interval }}
      {{- with $adminKey }}
      # Only an admin gets the series of every team.
      authorization:
        credentials: {{ pick . "name" "key" | toJson }}
      {{- end }}
    {{- end }}
    - port: http
      interval: {{ $monitoring.interval }}
      # A router's HTTP port would repeat the series of whichever process answers.
      relabelings:
        - action: drop
          sourceLabels: [__meta_kubernetes_pod_container_name]
          regex: router
    {{- range untilStep 1 (include "baton.mostPodWorkers" . | int) 1 }}
    - port: http-{{ . }}
      interval: {{ $monitoring.interval }}
    {{- end }}
{{- end }}
{{- if $monitoring.alerts }}
---
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata:
  name: {{ include "baton.name" . }}
  labels:
    {{- toYaml $labels | nindent 4 }}
spec:
  {{- .Files.Get "files/alerts.yaml" | trim | nindent 2 }}
{{- end }}
{{- if $monitoring.dashboard }}
---
apiVersion: v1
kind: ConfigMap
metadata:
  name: {{ include "baton.name" . }}-dashboard
  labels:
    {{- include "baton.labels" . | nindent 4 }}
    grafana_dashboard: "1"
data:
  baton.json: |
    {{- .Files.Get "files/dashboard.json" | trim | nindent 4 }}
{{- end }}
