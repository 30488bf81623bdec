{{- if .Values.networkPolicy.enabled }}
{{- $podWorkers := include "baton.mostPodWorkers" . | int | until }}
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: {{ include "baton.name" . }}-router
  labels:
    {{- include "baton.labels" . | nindent 4 }}
spec:
  podSelector:
    {{- include "baton.componentSelector" (list . "router") | nindent 4 }}
  policyTypes: [Ingress]
  ingress:
    - ports: [{port: 8000}, {port: 8001}]
      {{- with .Values.networkPolicy.clients }}
      from:
        {{- toYaml . | nindent 8 }}
      {{- end }}
    {{- with .Values.networkPolicy.monitoring }}
    - ports:
        {{- range until (int $.Values.router.processes) }}
        - port: {{ add 9100 . }}
        {{- end }}
      from:
        {{- toYaml . | nindent 8 }}
    {{- end }}
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: {{ include "baton.name" . }}-workers
  labels:
    {{- include "baton.labels" . | nindent 4 }}
spec:
  podSelector:
    {{- include "baton.componentSelector" (list . "context" "generation" "further-worker") | nindent 4 }}
  policyTypes: [Ingress]
  ingress:
    - ports:
        {{- range $podWorkers }}
        - port: {{ mul 3 . | add 9000 }}
        {{- end }}
      from:
        - podSelector:
            {{- include "baton.componentSelector" (list . "router") | nindent 12 }}
    # Every port, since UCX and the ranks of a worker that spans nodes pick their own.
    - from:
        - podSelector:
            {{- include "baton.componentSelector" (list . "context" "generation" "further-worker") | nindent 12 }}
    {{- with .Values.networkPolicy.monitoring }}
    - ports:
        {{- range $podWorkers }}
        - port: {{ mul 3 . | add 9001 }}
        {{- end }}
      from:
        {{- toYaml . | nindent 8 }}
    {{- end }}
{{- if not .Values.redis.url }}
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: {{ include "baton.name" . }}-redis
  labels:
    {{- include "baton.labels" . | nindent 4 }}
spec:
  podSelector:
    {{- include "baton.componentSelector" (list . "redis") | nindent 4 }}
  policyTypes: [Ingress]
  ingress:
    - ports: [{port: 6379}]
      from:
        - podSelector:
            {{- include "baton.componentSelector" (list . "router" "context" "generation" "further-worker" "redis") | nindent 12 }}
{{- end }}
{{- end }}
