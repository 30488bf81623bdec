{{- /*
The model that a router loads when it starts. It is kept out of the routers' pod template, so that another model
restarts only the workers, and the running routers learn of it from those.
*/ -}}
apiVersion: v1
kind: ConfigMap
metadata:
  name: {{ include "baton.name" . }}-model
  labels:
    {{- include "baton.labels" . | nindent 4 }}
data:
  {{- $quoted := list }}
  {{- range include "baton.inlineModelArgs" . | empty | ternary .Values.modelArgs list }}
  {{- $quoted = append $quoted (toString . | replace "'" "'\\''" | squote) }}
  {{- end }}
  model: {{ quote .Values.model }}
  args: {{ join " " $quoted | quote }}
  rollout: {{ include "baton.rollout" (list . .Values) | quote }}
