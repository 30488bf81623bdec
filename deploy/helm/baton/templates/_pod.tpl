{{- define "baton.image" -}}
{{ .Values.image.repository }}:{{ .Values.image.tag | default (printf "%s-%s" .Chart.AppVersion .Values.device) }}
{{- end -}}

{{- define "baton.containerSecurity" -}}
allowPrivilegeEscalation: false
readOnlyRootFilesystem: true
capabilities:
  drop: [ALL]
{{- end -}}

{{/* The pod fields that `podSpec` may add to or replace. Takes the root context and the group. */}}
{{- define "baton.podDefaults" -}}
{{- $root := first . -}}
serviceAccountName: {{ include "baton.name" $root }}
automountServiceAccountToken: false
# Service links would set BATON_PORT and the like, which Baton reads as its settings.
enableServiceLinks: false
# Makes the pause container process 1, which reaps what a crashed engine leaves.
shareProcessNamespace: true
{{- with $root.Values.image.pullSecrets }}
imagePullSecrets:
  {{- range . }}
  - name: {{ . }}
  {{- end }}
{{- end }}
securityContext:
  runAsNonRoot: true
  runAsUser: 10001
  runAsGroup: 10001
  fsGroup: 10001
  fsGroupChangePolicy: OnRootMismatch
  seccompProfile:
    type: RuntimeDefault
topologySpreadConstraints:
  - maxSkew: 1
    topologyKey: kubernetes.io/hostname
    whenUnsatisfiable: ScheduleAnyway
    labelSelector:
      {{- include "baton.groupSelector" . | nindent 6 }}
{{- end -}}

{{- define "baton.podSpec" -}}
{{- $own := (last .).values.podSpec -}}
{{- mergeOverwrite (include "baton.podDefaults" . | fromYaml) $own | toYaml -}}
{{- end -}}

{{/* The variables of all three services. */}}
{{- define "baton.variables" -}}
- name: POD_NAME
  valueFrom:
    fieldRef: {fieldPath: metadata.name}
- name: POD_IP
  valueFrom:
    fieldRef: {fieldPath: status.podIP}
# Compilers keep their caches under HOME.
- {name: HOME, value: /models}
- {name: HF_HOME, value: /models}
{{- range list
  (include "baton.secretVariable" (list . "HF_TOKEN" "hub-token"))
  (include "baton.secretVariable" (list . "BATON_WORKER_TOKEN" "worker-token"))
  (include "baton.redisPasswordVariable" .)
| compact }}
{{ . }}
{{- end }}
- name: BATON_REDIS
  value: {{ include "baton.redisUrl" . | quote }}
{{- end -}}

{{/* Server-side apply refuses a repeated variable. The first one's place is kept, for the sake of $(NAME). */}}
{{- define "baton.lastOfEachName" -}}
{{- $names := list -}}
{{- $byName := dict -}}
{{- range . }}{{ $names = append $names .name }}{{ $_ := set $byName .name . }}{{ end -}}
{{- $variables := list -}}
{{- range uniq $names }}{{ $variables = append $variables (get $byName .) }}{{ end -}}
{{- toYaml $variables -}}
{{- end -}}

{{- define "baton.modelVolume" -}}
{{- $cache := .Values.modelCache -}}
- name: models
  {{- if or $cache.existingClaim $cache.createClaim }}
  persistentVolumeClaim:
    claimName: {{ $cache.existingClaim | default (printf "%s-models" (include "baton.name" .)) }}
  {{- else }}
  emptyDir: {}
  {{- end }}
{{- end -}}
