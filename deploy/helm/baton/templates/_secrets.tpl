{{/* The secrets given in the values, by their key in the Secret. */}}
{{- define "baton.givenSecrets" -}}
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

{{/* What the user has set a flag of the routers to. Takes the root context and the flag. */}}
{{- define "baton.routerSetting" -}}
{{- $values := (first .).Values -}}
{{- include "baton.setting" (list (first .) (dict "modelArgs" $values.modelArgs "values" $values.router) (last .)) -}}
{{- end -}}

{{/* Empty unless clients need a key. A router does not start without the api-keys of an existing Secret. */}}
{{- define "baton.hasKeys" -}}
{{- $secrets := .Values.secrets -}}
{{- $flags := print (include "baton.routerSetting" (list . "--api-key")) (include "baton.routerSetting" (list . "--keys")) -}}
{{- if or $secrets.apiKeys $secrets.keysSecret $secrets.existingSecret $flags }}true{{ end -}}
{{- end -}}

{{/* The keys that the chart generates, as a YAML list: those that the release needs, and is known to lack. */}}
{{- define "baton.generatedKeys" -}}
{{- $keys := list "worker-token" -}}
{{- if not .Values.redis.url }}{{ $keys = append $keys "redis-password" }}{{ end -}}
{{- if and (or (include "baton.hasKeys" .) .Values.allowOpenAccess) (not (include "baton.routerSetting" (list . "--admin-key"))) -}}
{{- $keys = append $keys "admin-key" -}}
{{- end -}}
{{- $given := include "baton.givenSecrets" . | fromYaml -}}
{{- with .Values.secrets.existingSecret -}}
{{- $secret := lookup "v1" "Secret" $.Release.Namespace . -}}
{{- $given = $secret.data | default dict -}}
{{- if not $secret }}{{ $keys = list }}{{ end -}}
{{- end -}}
{{- $lacking := list -}}
{{- range $keys }}{{ if not (get $given . | b64dec | trim) }}{{ $lacking = append $lacking . }}{{ end }}{{ end -}}
{{- toYaml $lacking -}}
{{- end -}}

{{/* Where a secret is, as a secretKeyRef, if there is such a secret. Takes the root context and the key. */}}
{{- define "baton.secretSource" -}}
{{- $root := first . -}}
{{- $key := last . -}}
{{- $existing := $root.Values.secrets.existingSecret -}}
{{- if has $key (include "baton.generatedKeys" $root | fromYamlArray) -}}
{{- dict "name" (printf "%s-generated" (include "baton.name" $root)) "key" $key "optional" false | toYaml -}}
{{- else if $existing -}}
{{- $optional := list "admin-key" "hub-token" -}}
{{- if $root.Values.redis.url }}{{ $optional = append $optional "redis-password" }}{{ end -}}
{{- if $root.Values.secrets.keysSecret }}{{ $optional = append $optional "api-keys" }}{{ end -}}
{{- dict "name" $existing "key" $key "optional" (has $key $optional) | toYaml -}}
{{- else if hasKey (include "baton.givenSecrets" $root | fromYaml) $key -}}
{{- dict "name" (include "baton.name" $root) "key" $key "optional" false | toYaml -}}
{{- end -}}
{{- end -}}

{{/* A variable from a Secret, if there is such a secret. Takes the root context, the variable and the key. */}}
{{- define "baton.secretVariable" -}}
{{- with include "baton.secretSource" (list (first .) (last .)) -}}
- name: {{ index $ 1 }}
  valueFrom:
    secretKeyRef:
      {{- . | nindent 6 }}
{{- end -}}
{{- end -}}

{{- define "baton.redisPasswordVariable" -}}
{{- include "baton.secretVariable" (list . "REDIS_PASSWORD" "redis-password") -}}
{{- end -}}

{{- define "baton.redisUrl" -}}
{{- .Values.redis.url | default (printf "redis://:$(REDIS_PASSWORD)@%s-redis:6379" (include "baton.name" .)) -}}
{{- end -}}
