{{/* What sets a router's container apart, for deployments.yaml to merge. */}}
{{- define "baton.routerContainer" -}}
{{- $files := .Values.fileStore | default dict }}
{{- if and $files.existingClaim $files.url }}{{ fail "fileStore takes an existingClaim or a url, not both" }}{{ end }}
args:
  - --port=8000
  - --grpc-port=8001
  - --metrics-port=9100
  - --processes={{ int .Values.router.processes }}
  {{- with $files.url | default ($files.existingClaim | empty | ternary "" "/files") }}
  - {{ printf "--file-store=%s" . | quote }}
  {{- end }}
  - --worker-flags=any
  {{- $awaited := dict }}
  {{- range $group := include "baton.groups" . | fromYamlArray }}
  {{- if and $group.values.autoscaling.enabled (eq (int $group.values.autoscaling.minReplicas) 0) }}
  {{- $words := list }}
  {{- range concat (list $group.model (printf "--rollout=%s" (include "baton.rollout" (list $ $group)))) $group.modelArgs }}
  {{- $words = append $words (toString . | replace "'" "'\\''" | squote) }}
  {{- end }}
  {{- $_ := set $awaited $group.model (join " " $words) }}
  {{- end }}
  {{- end }}
  {{- range $awaited }}
  - {{ printf "--await-model=%s" . | quote }}
  {{- end }}
env:
  {{- range $name, $key := dict "MODEL" "model" "MODEL_ROLLOUT" "rollout" "BATON_MODEL_ARGS" "args" }}
  - name: {{ $name }}
    valueFrom:
      configMapKeyRef: {name: {{ include "baton.name" $ }}-model, key: {{ $key }}}
  {{- end }}
  {{- range list
    (include "baton.secretVariable" (list . "BATON_API_KEY" "api-keys"))
    (include "baton.secretVariable" (list . "BATON_ADMIN_KEY" "admin-key"))
  | compact }}
  {{- . | nindent 2 }}
  {{- end }}
  # The CUDA image would otherwise be given every GPU of its node.
  - {name: NVIDIA_VISIBLE_DEVICES, value: void}
ports:
  - {name: http, containerPort: 8000}
  - {name: grpc, containerPort: 8001}
  {{- range until (int .Values.router.processes) }}
  - {name: metrics-{{ . }}, containerPort: {{ add 9100 . }}}
  {{- end }}
resources: {{ toJson .Values.router.resources }}
sharedMemory: 64Mi
{{- end -}}

{{/* Not empty if `modelArgs` refers to a variable. Kubernetes expands that only in a container's own arguments. */}}
{{- define "baton.inlineModelArgs" -}}
{{- if toJson .Values.modelArgs | contains "$(" }}true{{ end -}}
{{- end -}}
