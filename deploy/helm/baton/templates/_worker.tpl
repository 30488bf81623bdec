{{/* What sets a worker's container apart, for deployments.yaml to merge. Takes the root context and its group's values. */}}
{{- define "baton.workerContainer" -}}
{{- $values := (first .).Values -}}
{{- $worker := last . -}}
{{- $devices := deepCopy $values.rdma.resources -}}
{{- if eq $values.device "cuda" }}{{ $_ := set $devices $values.gpuResource $worker.tensorParallelSize }}{{ end -}}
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
{{- end -}}
