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

{{/* The prefix of all that is stored. An installed release keeps the one that it has, whatever gave it. */}}
{{- define "baton.clusterName" -}}
{{- $router := lookup "apps/v1" "Deployment" .Release.Namespace (printf "%s-router" (include "baton.name" .)) -}}
{{- $args := list -}}
{{- range dig "spec" "template" "spec" "containers" list $router -}}
{{- if eq .name "router" }}{{ $args = .args }}{{ end -}}
{{- end -}}
{{- $installed := include "baton.flagValue" (list $args "--cluster") -}}
{{- coalesce .Values.clusterName $installed (printf "%s-%s" .Release.Namespace .Release.Name) -}}
{{- end -}}

{{/*
Workers of one version must agree, so whatever shapes the model starts a new one. A new image must not, or
streams could not move across an upgrade. Takes the root context and a group.
*/}}
{{- define "baton.rollout" -}}
{{- list (last .).model (last .).modelArgs (first .).Values.device | toJson | sha256sum | trunc 8 -}}
{{- end -}}
