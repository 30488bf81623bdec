{{- range $role := list "router" "context" "generation" }}
{{- $budget := (get $.Values $role).disruptionBudget }}
{{- if $budget.enabled }}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: {{ include "baton.name" $ }}-{{ $role }}
  labels:
    {{- include "baton.labels" $ | nindent 4 }}
spec:
  maxUnavailable: {{ $budget.maxUnavailable }}
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    {{- include "baton.componentSelector" (list $ $role) | nindent 4 }}
{{- end }}
{{- end }}
