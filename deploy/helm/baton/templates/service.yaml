apiVersion: v1
kind: Service
metadata:
  name: {{ include "baton.name" . }}
  labels:
    {{- include "baton.labels" . | nindent 4 }}
  {{- with .Values.service.annotations }}
  annotations:
    {{- toYaml . | nindent 4 }}
  {{- end }}
spec:
  type: {{ .Values.service.type }}
  ipFamilyPolicy: {{ eq .Values.listenHost "::" | ternary "PreferDualStack" "SingleStack" }}
  selector:
    {{- include "baton.selector" . | nindent 4 }}
    app.kubernetes.io/component: router
  ports:
    - {name: http, port: 8000, targetPort: http}
    - {name: grpc, port: 8001, targetPort: grpc, appProtocol: kubernetes.io/h2c}
