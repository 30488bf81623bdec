{{/*
Every Deployment and LeaderWorkerSet of Baton's, as a YAML list. A further model's workers take the values of their role,
and then their own. They have a component of their own, since the selectors of the first model's Deployments cannot change.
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
{{- range list "replicas" "nodes" "tensorParallelSize" "dataParallelSize" }}{{ $_ := set $values . 1 }}{{ end -}}
{{- $_ := set $values "args" list -}}
{{- $_ := set $values.autoscaling "enabled" false -}}
{{- $name := printf "%s-%s" $model.name (trunc 3 $role) -}}
{{- $groups = append $groups (dict
  "name" $name "role" $role "component" "further-worker" "labels" (dict "baton/group" $name)
  "values" (mergeOverwrite $values (get $model $role | default dict))
  "model" $model.model "modelArgs" ($model.modelArgs | default list) "pooling" $model.pooling
) -}}
{{- end -}}
{{- end -}}
{{- range $groups }}{{ $_ := merge . (include "baton.shape" . | fromYaml) }}{{ end -}}
{{- toYaml $groups -}}
{{- end -}}

{{/* How one replica of a group lies on pods. Each data-parallel rank is a worker to the routers. */}}
{{- define "baton.shape" -}}
{{- $nodes := .values.nodes | default 1 | int -}}
{{- $workers := .values.dataParallelSize | default 1 | int -}}
{{- if and (gt $workers 1) (mod $workers $nodes) -}}
{{- fail (printf "nodes of %s must divide its dataParallelSize: a data-parallel rank lies on one node" .name) -}}
{{- end -}}
apiVersion: {{ gt $nodes 1 | ternary "leaderworkerset.x-k8s.io/v1" "apps/v1" }}
kind: {{ gt $nodes 1 | ternary "LeaderWorkerSet" "Deployment" }}
nodes: {{ $nodes }}
workers: {{ $workers }}
podWorkers: {{ div $workers $nodes | max 1 }}
{{- end -}}

{{/* The most workers in any one pod. The ports of each further one are 3 higher. */}}
{{- define "baton.mostPodWorkers" -}}
{{- $most := 1 -}}
{{- range include "baton.groups" . | fromYamlArray }}{{ $most = max $most .podWorkers }}{{ end -}}
{{- $most -}}
{{- end -}}

{{/* Takes the root context and a group. */}}
{{- define "baton.groupSelector" -}}
{{- $selector := include "baton.componentSelector" (list (first .) (last .).component) | fromYaml -}}
{{- $_ := merge $selector.matchLabels (last .).labels -}}
{{- toYaml $selector -}}
{{- end -}}
