# An 8B model on 6 to 12 GPUs of 80 GB. Needs KEDA, the Prometheus Operator, a storage class with ReadWriteMany,
# and the Secret that docs/kubernetes.md shows.
device: cuda
model: Qwen/Qwen3-8B
modelArgs: [--dtype=bfloat16, --max-model-len=32768]
args: [--log-format=json]

secrets:
  existingSecret: baton-secrets

modelCache:
  createClaim: true
  size: 50Gi

router:
  processes: 2
  args: [--enable-auto-tool-choice, --tool-call-parser=hermes, --reasoning-parser=qwen3]
  resources:
    requests: {cpu: "2", memory: 4Gi}

context:
  tensorParallelSize: 1
  args: [--max-num-batched-tokens=16384]
  resources:
    requests: {cpu: "4", memory: 32Gi}
  rollingUpdate: {maxSurge: 0, maxUnavailable: 1}
  autoscaling: {enabled: true, minReplicas: 2, maxReplicas: 4}

generation:
  tensorParallelSize: 2
  sharedMemory: 8Gi
  resources:
    requests: {cpu: "6", memory: 48Gi}
  rollingUpdate: {maxSurge: 0, maxUnavailable: 1}
  autoscaling: {enabled: true, minReplicas: 2, maxReplicas: 4}

monitoring:
  podMonitor: true
  alerts: true
  dashboard: true
