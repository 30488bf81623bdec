{{- range $group := include "baton.groups" . | fromYamlArray }}
{{- $budget := $group.values.disruptionBudget }}
{{- if $budget.enabled }}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: {{ include "baton.name" $ }}-{{ $group.name }}
  labels:
    {{- include "baton.labels" $ | nindent 4 }}
spec:
  maxUnavailable: {{ $budget.maxUnavailable }}
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    {{- include "baton.groupSelector" (list $ $group) | nindent 4 }}
{{- end }}
{{- end }}
