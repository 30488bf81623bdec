{{- if not .Values.redis.url }}
apiVersion: apps/v1
kind: Deployment
metadata:
  name: {{ include "baton.name" . }}-redis
  labels:
    {{- include "baton.labels" . | nindent 4 }}
    app.kubernetes.io/component: redis
spec:
  replicas: 1
  # Two at once would each see half of the cluster.
  strategy:
    type: Recreate
  selector:
    matchLabels:
      {{- include "baton.selector" . | nindent 6 }}
      app.kubernetes.io/component: redis
  template:
    metadata:
      labels:
        {{- include "baton.selector" . | nindent 8 }}
        app.kubernetes.io/component: redis
      {{- with .Values.secrets.redisPassword }}
      annotations:
        checksum/secrets: {{ sha256sum . | quote }}
      {{- end }}
    spec:
      {{- include "baton.podSpec" (list . (dict "component" "redis" "labels" dict "values" .Values.redis)) | nindent 6 }}
      terminationGracePeriodSeconds: 10
      containers:
        - name: redis
          image: {{ .Values.redis.image }}
          command: [redis-server]
          args:
            - --save
            - ""
            - --protected-mode
            - "no"
            - --maxmemory
            - {{ .Values.redis.maxMemory }}
            - --maxmemory-policy
            - volatile-lru
          {{- with include "baton.redisPasswordVariable" . }}
            - --requirepass
            - $(REDIS_PASSWORD)
          env:
            {{- . | nindent 12 }}
          {{- end }}
          ports:
            - {name: redis, containerPort: 6379}
          resources:
            {{- toYaml .Values.redis.resources | nindent 12 }}
          readinessProbe:
            tcpSocket: {port: redis}
            periodSeconds: 2
          livenessProbe:
            tcpSocket: {port: redis}
          securityContext:
            {{- include "baton.containerSecurity" . | nindent 12 }}
---
apiVersion: v1
kind: Service
metadata:
  name: {{ include "baton.name" . }}-redis
  labels:
    {{- include "baton.labels" . | nindent 4 }}
spec:
  selector:
    {{- include "baton.selector" . | nindent 4 }}
    app.kubernetes.io/component: redis
  ports:
    - {name: redis, port: 6379, targetPort: redis}
{{- end }}
