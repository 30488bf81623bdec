{{- $route := .Values.httpRoute }}
{{- if $route.enabled }}
apiVersion: gateway.networking.k8s.io/v1
kind: HTTPRoute
metadata:
  name: {{ include "baton.name" . }}
  labels:
    {{- include "baton.labels" . | nindent 4 }}
spec:
  parentRefs:
    {{- toYaml $route.parentRefs | nindent 4 }}
  {{- with $route.hostnames }}
  hostnames: {{ toJson . }}
  {{- end }}
  rules:
    - matches:
        {{- range $route.paths }}
        - path: {type: PathPrefix, value: {{ quote . }}}
        {{- end }}
      # A gateway's default limit would cut long streams.
      timeouts: {request: 0s}
      backendRefs:
        - {name: {{ include "baton.name" . }}, port: 8000}
{{- end }}
