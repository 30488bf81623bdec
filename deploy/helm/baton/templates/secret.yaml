{{- $secrets := .Values.secrets }}
{{- $given := include "baton.givenSecrets" . }}
{{- if and $given $secrets.existingSecret }}
{{- fail "Give either secrets.existingSecret or the secrets themselves, not both" }}
{{- end }}
{{- if and $secrets.existingSecret (not $secrets.keysSecret) }}
{{- $existing := lookup "v1" "Secret" .Release.Namespace $secrets.existingSecret }}
{{- if and $existing (not (dig "data" "api-keys" "" $existing | b64dec | regexMatch "[^,\\s]")) }}
{{- fail (printf "The Secret %s has no api-keys: add some, or set secrets.keysSecret" $secrets.existingSecret) }}
{{- end }}
{{- end }}
{{- range $door, $isOpen := dict
  "An Ingress" .Values.ingress.enabled
  "An HTTPRoute" .Values.httpRoute.enabled
  (printf "A Service of type %s" .Values.service.type) (ne .Values.service.type "ClusterIP")
}}
{{- if and $isOpen (not (include "baton.hasKeys" $)) (not $.Values.allowOpenAccess) }}
{{- fail (printf "%s would let anyone use the model: set secrets.apiKeys, secrets.keysSecret or secrets.existingSecret, or allowOpenAccess if that is meant" $door) }}
{{- end }}
{{- end }}
{{- with $given }}
apiVersion: v1
kind: Secret
metadata:
  name: {{ include "baton.name" $ }}
  labels:
    {{- include "baton.labels" $ | nindent 4 }}
data:
  {{- trim . | nindent 2 }}
{{- end }}
