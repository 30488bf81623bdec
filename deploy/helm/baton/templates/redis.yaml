{{- if not .Values.redis.url }}
{{- $name := printf "%s-redis" (include "baton.name" .) }}
{{- $volume := .Values.redis.volume | default dict }}
{{- $copies := include "baton.replacesDisklessRedis" . }}
{{- if not $volume.existingClaim }}
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: {{ $name }}
  labels:
    {{- include "baton.labels" . | nindent 4 }}
  annotations:
    helm.sh/resource-policy: keep
spec:
  accessModes: [ReadWriteOnce]
  {{- with $volume.storageClass }}
  storageClassName: {{ . }}
  {{- end }}
  resources:
    requests:
      storage: {{ $volume.size | default "4Gi" }}
---
{{- end }}
apiVersion: apps/v1
kind: Deployment
metadata:
  name: {{ $name }}
  labels:
    {{- include "baton.labels" . | nindent 4 }}
    app.kubernetes.io/component: redis
spec:
  replicas: 1
  strategy:
    {{- if $copies }}
    # The old pod stays until the new one has copied it.
    type: RollingUpdate
    rollingUpdate: {maxSurge: 1, maxUnavailable: 0}
    {{- else }}
    # Two at once would write the same files, and each see half of the cluster.
    type: Recreate
    {{- end }}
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
      {{- if $copies }}
      initContainers:
        - name: copy
          image: {{ .Values.redis.image }}
          workingDir: /data
          command:
            - sh
            - -ec
            - |
              {{- .Files.Get "files/copy-redis.sh" | trim | nindent 14 }}
          args: [copy, -h, {{ $name }}]
          env:
            {{- include "baton.redisPasswordVariable" . | nindent 12 }}
          resources:
            {{- toYaml .Values.redis.resources | nindent 12 }}
          securityContext:
            {{- include "baton.containerSecurity" . | nindent 12 }}
          volumeMounts:
            - {name: data, mountPath: /data}
      {{- end }}
      containers:
        - name: redis
          image: {{ .Values.redis.image }}
          workingDir: /data
          command: [redis-server]
          args:
            - --save
            - ""
            - --appendonly
            - "yes"
            - --appendfsync
            - everysec
            - --maxmemory
            - {{ .Values.redis.maxMemory }}
            - --maxmemory-policy
            - noeviction
            - --requirepass
            - $(REDIS_PASSWORD)
          env:
            {{- include "baton.redisPasswordVariable" . | nindent 12 }}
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
          volumeMounts:
            - {name: data, mountPath: /data}
      volumes:
        - name: data
          persistentVolumeClaim: {claimName: {{ $volume.existingClaim | default $name | quote }}}
---
apiVersion: v1
kind: Service
metadata:
  name: {{ $name }}
  labels:
    {{- include "baton.labels" . | nindent 4 }}
spec:
  selector:
    {{- include "baton.selector" . | nindent 4 }}
    app.kubernetes.io/component: redis
  ports:
    - {name: redis, port: 6379, targetPort: redis}
{{- end }}

{{- /* Empty unless the installed Redis has its data in memory alone, as in the chart's first release. */}}
{{- define "baton.replacesDisklessRedis" -}}
{{- $installed := lookup "apps/v1" "Deployment" .Release.Namespace (printf "%s-redis" (include "baton.name" .)) -}}
{{- $isDiskless := not (dig "spec" "template" "spec" "volumes" list $installed) -}}
{{- /* An upgrade that comes while the copy is still under way must not stop the old pod. */ -}}
{{- $isCopying := and (eq (dig "spec" "strategy" "type" "" $installed) "RollingUpdate") (gt (dig "status" "replicas" 0 $installed | int) 1) -}}
{{- if and $installed (or $isDiskless $isCopying) }}true{{ end -}}
{{- end -}}
