{{/* Short enough for the longest suffix and a pod's own. */}}
{{- define "baton.name" -}}
{{- $name := contains "baton" .Release.Name | ternary .Release.Name (printf "%s-baton" .Release.Name) -}}
{{- if gt (len $name) 36 -}}
{{- $name = printf "%s-%s" (trunc 27 $name | trimSuffix "-") (sha256sum $name | trunc 8) -}}
{{- end -}}
{{- $name -}}
{{- end -}}

{{- define "baton.selector" -}}
app.kubernetes.io/name: baton
app.kubernetes.io/instance: {{ .Release.Name | quote }}
{{- end -}}

{{- define "baton.labels" -}}
{{ include "baton.selector" . }}
app.kubernetes.io/version: {{ .Chart.AppVersion | quote }}
{{- end -}}

{{/* Takes the root context, then the components to select. */}}
{{- define "baton.componentSelector" -}}
matchLabels:
  {{- include "baton.selector" (first .) | nindent 2 }}
matchExpressions:
  - key: app.kubernetes.io/component
    operator: In
    values: {{ rest . | toJson }}
{{- end -}}

{{/*
A fleet refuses a worker that could not continue its logs, so whatever shapes the model must also rename the cluster.
A release must not, or streams could not move across an upgrade: "0.1.0" keeps the names that the first one gave.
*/}}
{{- define "baton.clusterName" -}}
{{- $shape := list .Values.model .Values.modelArgs .Values.device "0.1.0" | toJson | sha256sum | trunc 8 -}}
{{- .Values.clusterName | default (printf "%s-%s-%s" .Release.Namespace .Release.Name $shape) -}}
{{- end -}}
