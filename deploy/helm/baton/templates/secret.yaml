{{- with include "baton.secretData" . }}
{{- if $.Values.secrets.existingSecret }}
{{- fail "Give either secrets.existingSecret or the secrets themselves, not both" }}
{{- end }}
apiVersion: v1
kind: Secret
metadata:
  name: {{ include "baton.name" $ }}
  labels:
    {{- include "baton.labels" $ | nindent 4 }}
data:
  {{- trim . | nindent 2 }}
{{- end }}
