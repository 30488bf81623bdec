{{/* What sets a worker's container apart, for its pod template. Takes the root context and its group. */}}
{{- define "baton.workerContainer" -}}
{{- $values := (first .).Values -}}
{{- $group := last . -}}
{{- $worker := $group.values -}}
{{- $podRanks := include "baton.podRanks" . | int -}}
{{- $devices := deepCopy $values.rdma.resources -}}
{{- if eq $values.device "cuda" }}{{ $_ := set $devices $values.gpuResource $podRanks }}{{ end -}}
args:
  - --port=9000
  - --http-port=9001
  - --kv-port=9002
  - --tensor-parallel-size={{ int $worker.tensorParallelSize }}
{{- if gt (int $group.workers) 1 }}
  - --data-parallel-size={{ int $group.workers }}
{{- end }}
{{- if gt (int $group.nodes) 1 }}
  - --nnodes={{ int $group.nodes }}
  - --node-rank=$(LWS_WORKER_INDEX)
  - --master-addr=$(LWS_LEADER_ADDRESS)
{{- end }}
{{- $tiers := include "baton.tiers" . | fromYaml }}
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
env:
  # The other compilers keep their caches under HOME by themselves.
  - {name: TORCHINDUCTOR_CACHE_DIR, value: $(HOME)/.cache/torchinductor}
{{- end }}
ports:
  {{- range until (int $group.podWorkers) }}
  {{- $suffix := gt . 0 | ternary (printf "-%d" .) "" }}
  - {name: grpc{{ $suffix }}, containerPort: {{ mul 3 . | add 9000 }}}
  - {name: http{{ $suffix }}, containerPort: {{ mul 3 . | add 9001 }}}
  - {name: kv{{ $suffix }}, containerPort: {{ mul 3 . | add 9002 }}}
  {{- end }}
kvClaim: {{ $tiers.existingClaim | default "" | quote }}
resources: {{ empty $devices | ternary dict (dict "limits" $devices) | merge (deepCopy $worker.resources) | toJson }}
sharedMemory: {{ include "baton.sharedMemory" . | quote }}
{{- end -}}

{{/* The chart's kvCache, unless a worker is split between nodes and so can have no tiers. Takes the root context and a group. */}}
{{- define "baton.tiers" -}}
{{- if le (int (last .).nodes) (int (last .).workers) }}{{ (first .).Values.kvCache | default dict | toYaml }}{{ end -}}
{{- end -}}

{{/* The devices of one pod. Takes the root context and its group. */}}
{{- define "baton.podRanks" -}}
{{- $group := last . -}}
{{- $ranks := mul $group.values.tensorParallelSize $group.workers -}}
{{- range $spellings := list (list "--pipeline-parallel-size" "-pp") (list "--prefill-context-parallel-size" "-pcp") -}}
{{- $size := include "baton.setting" (concat $ $spellings) | default "1" -}}
{{- if not (regexMatch "^[1-9][0-9]*$" $size) -}}
{{- fail (printf "%s of %s must be a whole number from 1, not %q: it counts in the pod's GPUs" (first $spellings) (last $).name $size) -}}
{{- end -}}
{{- $ranks = mul $ranks $size -}}
{{- end -}}
{{- if mod $ranks $group.nodes -}}
{{- fail (printf "nodes of %s must divide the product of its parallel sizes, which is %d" $group.name $ranks) -}}
{{- end -}}
{{- div $ranks $group.nodes -}}
{{- end -}}

{{/*
The size of a pod's /dev/shm, where the RAM tiers lie. It is empty, which leaves the pod's memory as the bound, for a
tier whose size the chart does not set: a disk tier brings one that follows from the model.
*/}}
{{- define "baton.sharedMemory" -}}
{{- $tiers := include "baton.tiers" . | fromYaml -}}
{{- $own := (last .).values.sharedMemory -}}
{{- if include "baton.setting" (append . "--kv-ram") -}}
{{- else if $tiers.ram -}}
{{- add (include "baton.mebibytes" $own) (include "baton.mebibytes" $tiers.ram | mul (last .).podWorkers) }}Mi
{{- else if not (or $tiers.existingClaim (include "baton.setting" (append . "--kv-disk"))) -}}
{{- $own -}}
{{- end -}}
{{- end -}}
