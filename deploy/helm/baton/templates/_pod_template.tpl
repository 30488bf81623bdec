{{/* The pods of a Deployment or a LeaderWorkerSet. Takes the root context and a group. */}}
{{- define "baton.podTemplate" -}}
{{- $group := last . -}}
{{- $ := first . -}}
{{- $tls := ($.Values.clusterTls | default dict).existingSecret -}}
{{- $role := $group.role -}}
{{- $service := $group.values -}}
{{- $identity := merge (dict "app.kubernetes.io/component" $group.component) $group.labels -}}
{{- $isRouter := eq $role "router" -}}
{{- $own := dict -}}
{{- if $isRouter -}}
{{- $own = include "baton.routerContainer" $ | fromYaml -}}
{{- else -}}
{{- $own = include "baton.workerContainer" (list $ $group) | fromYaml -}}
{{- end -}}
{{- $kvClaim := $own.kvClaim -}}
{{- $filesClaim := $isRouter | ternary ($.Values.fileStore | default dict).existingClaim "" -}}
{{- $keys := $isRouter | ternary $.Values.secrets.keysSecret "" -}}
{{- $modelArgs := and $isRouter (include "baton.inlineModelArgs" $ | empty) | ternary list $group.modelArgs -}}
{{- $preStopSeconds := $isRouter | ternary 5 0 -}}
{{- $stopSeconds := add $preStopSeconds $service.drainSeconds 10 -}}
metadata:
  labels:
    {{- $ours := merge (include "baton.labels" $ | fromYaml) $identity }}
    {{- merge $ours ($service.podLabels | default dict) | toYaml | nindent 4 }}
  {{- $annotations := deepCopy $service.podAnnotations }}
  {{- $given := include "baton.givenSecrets" $ | fromYaml }}
  {{- with $isRouter | ternary $given (omit $given "api-keys" "admin-key") }}
  {{- $_ := set $annotations "checksum/secrets" (toJson . | sha256sum) }}
  {{- end }}
  {{- with $annotations }}
  annotations:
    {{- toYaml . | nindent 4 }}
  {{- end }}
spec:
  {{- include "baton.podSpec" (list $ $group) | nindent 2 }}
  {{- if not $isRouter }}
  # A worker exits within drainSeconds, unless it finishes the streams of a version that is being replaced.
  {{- end }}
  terminationGracePeriodSeconds: {{ max $stopSeconds ($isRouter | ternary 0 1810) }}
  containers:
    - name: {{ $role }}
      image: {{ include "baton.image" $ }}
      imagePullPolicy: {{ $.Values.image.pullPolicy }}
      command: [baton, {{ $role }}]
      args:
        - {{ $isRouter | ternary "$(MODEL)" $group.model | printf "--model=%s" | quote }}
        - {{ printf "--cluster=%s" (include "baton.clusterName" $) | quote }}
        - "--rollout={{ $isRouter | ternary "$(MODEL_ROLLOUT)" (include "baton.rollout" (list $ $group)) }}"
        {{- if not $group.labels }}
        - "--lineage=main"
        {{- end }}
        - "--id=$(POD_NAME)"
        - "--host={{ $.Values.listenHost }}"
        - "--advertise-host=$(POD_IP)"
        - "--drain-seconds={{ int $service.drainSeconds }}"
        {{- if $tls }}
        - "--cluster-tls=/cluster-tls"
        {{- end }}
        {{- if $keys }}
        - "--keys=/keys/keys.yaml"
        {{- end }}
        {{- range concat $own.args $modelArgs $.Values.args $service.args }}
        - {{ quote . }}
        {{- end }}
      env:
        {{- concat (include "baton.variables" $ | fromYamlArray) $own.env $.Values.env $service.env | include "baton.lastOfEachName" | nindent 8 }}
      ports:
        {{- toYaml $own.ports | nindent 8 }}
      resources:
        {{- toYaml $own.resources | nindent 8 }}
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
        terminationGracePeriodSeconds: {{ $stopSeconds }}
      {{- if $isRouter }}
      # Not /health: with every worker gone, a router should still queue requests and say why.
      {{- else }}
      # Passes once a router gives the worker requests, so a version that fails its test stops the rollout.
      {{- end }}
      readinessProbe:
        httpGet: {path: /ready, port: http}
        periodSeconds: 5
        timeoutSeconds: 5
        {{- if gt (int $group.nodes) 1 }}
        # Does the job of a Deployment's minReadySeconds, which a LeaderWorkerSet lacks.
        successThreshold: 7
        {{- end }}
      livenessProbe:
        httpGet: {path: /live, port: http}
        periodSeconds: 10
        timeoutSeconds: 5
        failureThreshold: 6
        terminationGracePeriodSeconds: {{ $stopSeconds }}
      securityContext:
        {{- include "baton.containerSecurity" $ | nindent 8 }}
      volumeMounts:
        - {name: models, mountPath: /models}
        - {name: tmp, mountPath: /tmp}
        - {name: shm, mountPath: /dev/shm}
        {{- if $kvClaim }}
        - {name: kv, mountPath: /kv}
        {{- end }}
        {{- if $tls }}
        - {name: cluster-tls, mountPath: /cluster-tls, readOnly: true}
        {{- end }}
        {{- if $filesClaim }}
        - {name: files, mountPath: /files}
        {{- end }}
        {{- if $keys }}
        - {name: keys, mountPath: /keys, readOnly: true}
        {{- end }}
        {{- with $.Values.extraVolumeMounts }}
        {{- toYaml . | nindent 8 }}
        {{- end }}
  volumes:
    {{- include "baton.modelVolume" $ | nindent 4 }}
    - name: tmp
      emptyDir: {}
    - name: shm
      emptyDir:
        medium: Memory
        {{- with $own.sharedMemory }}
        sizeLimit: {{ . }}
        {{- end }}
    {{- with $kvClaim }}
    - name: kv
      persistentVolumeClaim: {claimName: {{ quote . }}}
    {{- end }}
    {{- with $tls }}
    - name: cluster-tls
      secret: {secretName: {{ quote . }}}
    {{- end }}
    {{- with $filesClaim }}
    - name: files
      persistentVolumeClaim: {claimName: {{ quote . }}}
    {{- end }}
    {{- with $keys }}
    - name: keys
      secret: {secretName: {{ quote . }}}
    {{- end }}
    {{- with $.Values.extraVolumes }}
    {{- toYaml . | nindent 4 }}
    {{- end }}
{{- end -}}
