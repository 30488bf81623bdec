{{- if and .Values.modelCache.createClaim (not .Values.modelCache.existingClaim) }}
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: {{ include "baton.name" . }}-models
  labels:
    {{- include "baton.labels" . | nindent 4 }}
spec:
  accessModes: {{ toJson .Values.modelCache.accessModes }}
  {{- with .Values.modelCache.storageClass }}
  storageClassName: {{ . }}
  {{- end }}
  resources:
    requests:
      storage: {{ .Values.modelCache.size }}
{{- end }}
