{{/* What sets a worker's container apart, for deployments.yaml to merge. Takes the root context and its group. */}}
{{- define "baton.workerContainer" -}}
{{- $values := (first .).Values -}}
{{- $worker := (last .).values -}}
{{- $devices := deepCopy $values.rdma.resources -}}
{{- if eq $values.device "cuda" }}{{ $_ := set $devices $values.gpuResource (include "baton.ranks" . | int) }}{{ end -}}
args:
  - --port=9000
  - --http-port=9001
  - --kv-port=9002
  - --tensor-parallel-size={{ int $worker.tensorParallelSize }}
{{- $tiers := $values.kvCache | default dict }}
{{- with $tiers.ram }}
  - --kv-ram={{ . }}
{{- end }}
{{- if $tiers.existingClaim }}
  - --kv-disk=/kv
  - --kv-disk-size={{ $tiers.diskSize }}
{{- end }}
{{- if eq $values.device "cpu" }}
env:
  # A thread for every core of the node would spend the pod's share on waiting.
  - name: OMP_NUM_THREADS
    valueFrom:
      resourceFieldRef: {resource: requests.cpu}
{{- else }}
env: []
{{- end }}
ports:
  - {name: grpc, containerPort: 9000}
  - {name: http, containerPort: 9001}
  - {name: kv, containerPort: 9002}
resources: {{ empty $devices | ternary dict (dict "limits" $devices) | merge (deepCopy $worker.resources) | toJson }}
readinessPath: /health
sharedMemory: {{ include "baton.sharedMemory" . | quote }}
{{- end -}}

{{/* The devices of one worker. Takes the root context and its group. */}}
{{- define "baton.ranks" -}}
{{- $ranks := (last .).values.tensorParallelSize -}}
{{- range $spellings := list (list "--pipeline-parallel-size" "-pp") (list "--prefill-context-parallel-size" "-pcp") -}}
{{- $size := include "baton.setting" (concat $ $spellings) | default "1" -}}
{{- if not (regexMatch "^[1-9][0-9]*$" $size) -}}
{{- fail (printf "%s of %s must be a whole number from 1, not %q: it counts in the pod's GPUs" (first $spellings) (last $).name $size) -}}
{{- end -}}
{{- $ranks = mul $ranks $size -}}
{{- end -}}
{{- int $ranks -}}
{{- end -}}

{{/*
The size of a worker's /dev/shm, where its RAM tier lies. It is empty, which leaves the pod's memory as the bound, for a
tier whose size the chart does not set: a disk tier brings one that follows from the model.
*/}}
{{- define "baton.sharedMemory" -}}
{{- $tiers := (first .).Values.kvCache | default dict -}}
{{- $own := (last .).values.sharedMemory -}}
{{- if include "baton.setting" (append . "--kv-ram") -}}
{{- else if $tiers.ram -}}
{{- add (include "baton.mebibytes" $own) (include "baton.mebibytes" $tiers.ram) }}Mi
{{- else if not (or $tiers.existingClaim (include "baton.setting" (append . "--kv-disk"))) -}}
{{- $own -}}
{{- end -}}
{{- end -}}
