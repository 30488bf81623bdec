{{/*
Every Deployment of Baton's, as a YAML list. A further model's workers take the values of their role, and then their own.
They have a component of their own, since the selectors of the first model's Deployments cannot change.
*/}}
{{- define "baton.groups" -}}
{{- $groups := list -}}
{{- range $role := list "router" "context" "generation" -}}
{{- $group := dict "name" $role "role" $role "component" $role "values" (get $.Values $role) "labels" dict -}}
{{- $groups = append $groups (merge $group (dict "model" $.Values.model "modelArgs" $.Values.modelArgs)) -}}
{{- end -}}
{{- $seen := list .Values.model -}}
{{- range $model := .Values.models -}}
{{- if or (has $model.model $seen) (has (printf "name %s" $model.name) $seen) -}}
{{- fail (printf "models has %s, or its name, a second time" $model.model) -}}
{{- end -}}
{{- $seen = concat $seen (list $model.model (printf "name %s" $model.name)) -}}
{{- range $role := hasKey $model "context" | ternary (list "context" "generation") (list "generation") -}}
{{- $values := deepCopy (get $.Values $role) -}}
{{- $_ := set $values "replicas" 1 }}{{ $_ := set $values "tensorParallelSize" 1 }}{{ $_ := set $values "args" list -}}
{{- $_ := set $values.autoscaling "enabled" false -}}
{{- $name := printf "%s-%s" $model.name (trunc 3 $role) -}}
{{- $groups = append $groups (dict
  "name" $name "role" $role "component" "further-worker" "labels" (dict "baton/group" $name)
  "values" (mergeOverwrite $values (get $model $role | default dict))
  "model" $model.model "modelArgs" ($model.modelArgs | default list) "pooling" $model.pooling
) -}}
{{- end -}}
{{- end -}}
{{- toYaml $groups -}}
{{- end -}}

{{/* Takes the root context and a group. */}}
{{- define "baton.groupSelector" -}}
{{- $selector := include "baton.componentSelector" (list (first .) (last .).component) | fromYaml -}}
{{- $_ := merge $selector.matchLabels (last .).labels -}}
{{- toYaml $selector -}}
{{- end -}}
