{{- range $group := include "baton.groups" . | fromYamlArray }}
{{- if eq $group.kind "Deployment" }}
{{- $service := $group.values }}
{{- $identity := merge (dict "app.kubernetes.io/component" $group.component) $group.labels }}
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: {{ include "baton.name" $ }}-{{ $group.name }}
  labels:
    {{- include "baton.labels" $ | nindent 4 }}
    {{- toYaml $identity | nindent 4 }}
spec:
  {{- if not $service.autoscaling.enabled }}
  replicas: {{ int $service.replicas }}
  {{- end }}
  {{- if ne $group.role "router" }}
  # Keeps the old worker until the other routers have caught up with the first that accepted its successor.
  minReadySeconds: 30
  {{- end }}
  progressDeadlineSeconds: {{ add $.Values.startupSeconds 600 }}
  strategy:
    type: RollingUpdate
    rollingUpdate:
      {{- toYaml $service.rollingUpdate | nindent 6 }}
  selector:
    matchLabels:
      {{- include "baton.selector" $ | nindent 6 }}
      {{- toYaml $identity | nindent 6 }}
  template:
    {{- include "baton.podTemplate" (list $ $group) | nindent 4 }}
{{- end }}
{{- end }}
