{{- range $group := include "baton.groups" . | fromYamlArray }}
{{- if eq $group.kind "LeaderWorkerSet" }}
{{- $name := printf "%s-%s" (include "baton.name" $) $group.name }}
{{- if gt (len $name) 48 }}
{{- fail (printf "%s spans nodes, so its name may have 48 characters at most: its StatefulSets' labels add to it" $name) }}
{{- end }}
---
apiVersion: {{ $group.apiVersion }}
kind: LeaderWorkerSet
metadata:
  name: {{ $name }}
  labels:
    {{- include "baton.labels" $ | nindent 4 }}
    {{- merge (dict "app.kubernetes.io/component" $group.component) $group.labels | toYaml | nindent 4 }}
spec:
  {{- if not $group.values.autoscaling.enabled }}
  replicas: {{ int $group.values.replicas }}
  {{- end }}
  # The first pod cannot get ready without the others.
  startupPolicy: LeaderCreated
  rolloutStrategy:
    type: RollingUpdate
    rollingUpdateConfiguration:
      {{- toYaml $group.values.rollingUpdate | nindent 6 }}
  leaderWorkerTemplate:
    size: {{ int $group.nodes }}
    restartPolicy: RecreateGroupOnPodRestart
    # For the first pod too: only --node-rank differs.
    workerTemplate:
      {{- include "baton.podTemplate" (list $ $group) | nindent 6 }}
{{- end }}
{{- end }}
