{{/* The secrets given in the values, by their key in the Secret. */}}
{{- define "baton.secretData" -}}
{{- $secrets := .Values.secrets -}}
{{- range $key, $value := dict
  "api-keys" (join "," $secrets.apiKeys)
  "admin-key" $secrets.adminKey
  "worker-token" $secrets.workerToken
  "redis-password" $secrets.redisPassword
  "hub-token" $secrets.hubToken
}}
{{- if $value }}
{{ $key }}: {{ b64enc $value | quote }}
{{- end }}
{{- end }}
{{- end -}}

{{/* A variable from the Secret, if there is such a secret. Takes the root context, the variable and the key. */}}
{{- define "baton.secretVariable" -}}
{{- $root := index . 0 -}}
{{- $key := index . 2 -}}
{{- $existing := $root.Values.secrets.existingSecret -}}
{{- $optional := list "admin-key" "hub-token" -}}
{{- if $root.Values.redis.url }}{{ $optional = append $optional "redis-password" }}{{ end -}}
{{- if $root.Values.secrets.keysSecret }}{{ $optional = append $optional "api-keys" }}{{ end -}}
{{- if or $existing (hasKey (include "baton.secretData" $root | fromYaml) $key) -}}
- name: {{ index . 1 }}
  valueFrom:
    secretKeyRef:
      name: {{ $existing | default (include "baton.name" $root) }}
      key: {{ $key }}
      optional: {{ has $key $optional }}
{{- end -}}
{{- end -}}

{{- define "baton.redisPasswordVariable" -}}
{{- include "baton.secretVariable" (list . "REDIS_PASSWORD" "redis-password") -}}
{{- end -}}

{{- define "baton.redisUrl" -}}
{{- $login := empty (include "baton.redisPasswordVariable" .) | ternary "" ":$(REDIS_PASSWORD)@" -}}
{{- .Values.redis.url | default (printf "redis://%s%s-redis:6379" $login (include "baton.name" .)) -}}
{{- end -}}
