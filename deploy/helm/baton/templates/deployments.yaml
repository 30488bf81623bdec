{{- range $role := list "router" "context" "generation" }}
{{- $service := get $.Values $role }}
{{- $isRouter := eq $role "router" }}
{{- $own := dict }}
{{- if $isRouter }}
{{- $own = include "baton.routerContainer" $ | fromYaml }}
{{- else }}
{{- $own = include "baton.workerContainer" (list $ $role) | fromYaml }}
{{- end }}
{{- $kvClaim := $isRouter | ternary "" ($.Values.kvCache | default dict).existingClaim }}
{{- $preStopSeconds := $isRouter | ternary 5 0 }}
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: {{ include "baton.name" $ }}-{{ $role }}
  labels:
    {{- include "baton.labels" $ | nindent 4 }}
    app.kubernetes.io/component: {{ $role }}
spec:
  {{- if not $service.autoscaling.enabled }}
  replicas: {{ int $service.replicas }}
  {{- end }}
  {{- if not $isRouter }}
  # Keeps the old worker until routers have found its successor, or new routers have taken over a renamed cluster.
  minReadySeconds: 30
  {{- end }}
  progressDeadlineSeconds: {{ add $.Values.startupSeconds 600 }}
  strategy:
    type: RollingUpdate
    rollingUpdate:
      {{- toYaml $service.rollingUpdate | nindent 6 }}
  selector:
    matchLabels:
      {{- include "baton.selector" $ | nindent 6 }}
      app.kubernetes.io/component: {{ $role }}
  template:
    metadata:
      labels:
        {{- $ours := set (include "baton.labels" $ | fromYaml) "app.kubernetes.io/component" $role }}
        {{- merge $ours ($service.podLabels | default dict) | toYaml | nindent 8 }}
      {{- $annotations := deepCopy $service.podAnnotations }}
      {{- with include "baton.secretData" $ }}
      {{- $_ := set $annotations "checksum/secrets" (sha256sum .) }}
      {{- end }}
      {{- with $annotations }}
      annotations:
        {{- toYaml . | nindent 8 }}
      {{- end }}
    spec:
      {{- include "baton.podSpec" (list $ $role) | nindent 6 }}
      terminationGracePeriodSeconds: {{ add $preStopSeconds $service.drainSeconds 10 }}
      containers:
        - name: {{ $role }}
          image: {{ $.Values.image.repository }}:{{ $.Values.image.tag | default (printf "%s-%s" $.Chart.AppVersion $.Values.device) }}
          imagePullPolicy: {{ $.Values.image.pullPolicy }}
          command: [baton, {{ $role }}]
          args:
            - {{ printf "--model=%s" $.Values.model | quote }}
            - {{ printf "--cluster=%s" (include "baton.clusterName" $) | quote }}
            - "--id=$(POD_NAME)"
            - "--host={{ $.Values.listenHost }}"
            - "--advertise-host=$(POD_IP)"
            - "--drain-seconds={{ int $service.drainSeconds }}"
            {{- range concat $own.args $.Values.modelArgs $.Values.args $service.args }}
            - {{ quote . }}
            {{- end }}
          env:
            {{- concat (include "baton.variables" $ | fromYamlArray) $own.env $.Values.env $service.env | include "baton.lastOfEachName" | nindent 12 }}
          ports:
            {{- toYaml $own.ports | nindent 12 }}
          resources:
            {{- toYaml $own.resources | nindent 12 }}
          {{- if $isRouter }}
          lifecycle:
            # Connections still arrive until every node has dropped the pod from the Service.
            preStop:
              exec:
                command: [sleep, {{ quote $preStopSeconds }}]
          # /health keeps a new router out of the Service until it has a worker.
          {{- end }}
          startupProbe:
            httpGet: {path: /health, port: http}
            periodSeconds: 2
            timeoutSeconds: 2
            failureThreshold: {{ div (add1 $.Values.startupSeconds) 2 }}
          readinessProbe:
            httpGet: {path: {{ $own.readinessPath }}, port: http}
            periodSeconds: 5
            timeoutSeconds: 5
          livenessProbe:
            httpGet: {path: /live, port: http}
            periodSeconds: 10
            timeoutSeconds: 5
            failureThreshold: 6
          securityContext:
            {{- include "baton.containerSecurity" $ | nindent 12 }}
          volumeMounts:
            - {name: models, mountPath: /models}
            - {name: tmp, mountPath: /tmp}
            - {name: shm, mountPath: /dev/shm}
            {{- if $kvClaim }}
            - {name: kv, mountPath: /kv}
            {{- end }}
            {{- with $.Values.extraVolumeMounts }}
            {{- toYaml . | nindent 12 }}
            {{- end }}
      volumes:
        {{- include "baton.modelVolume" $ | nindent 8 }}
        - name: tmp
          emptyDir: {}
        - name: shm
          emptyDir: {medium: Memory, sizeLimit: {{ $service.sharedMemory | default "64Mi" }}}
        {{- with $kvClaim }}
        - name: kv
          persistentVolumeClaim: {claimName: {{ quote . }}}
        {{- end }}
        {{- with $.Values.extraVolumes }}
        {{- toYaml . | nindent 8 }}
        {{- end }}
{{- end }}
