# Qwen3-235B in FP8 on two nodes of eight 141 GB GPUs: one prefills, and the other decodes.
# Needs RDMA, DeepEP in the image, a storage class with ReadWriteMany, and the Secret that docs/kubernetes.md shows.
# docs/gpus.md explains the layout, which has never run.
device: cuda
model: Qwen/Qwen3-235B-A22B-FP8
modelArgs: [--max-model-len=32768]
args: [--log-format=json]
startupSeconds: 3600

secrets:
  existingSecret: baton-secrets

modelCache:
  createClaim: true
  size: 300Gi

rdma:
  resources: {rdma/ib: 1}

router:
  processes: 4
  args: [--disaggregate=always, --enable-auto-tool-choice, --tool-call-parser=hermes, --reasoning-parser=qwen3]
  resources:
    requests: {cpu: "4", memory: 8Gi}

context:
  replicas: 2
  tensorParallelSize: 4
  args: [--enable-expert-parallel, --max-num-batched-tokens=16384]
  sharedMemory: 16Gi
  resources:
    requests: {cpu: "16", memory: 256Gi}
  # Give one node this label. Otherwise the two pods may take half of each node, and leave none for the group.
  podSpec:
    nodeSelector: {baton/role: context}
  rollingUpdate: {maxSurge: 0, maxUnavailable: 1}

generation:
  # With a third node, `nodes: 2` and `dataParallelSize: 16` spread the experts wider. That needs LeaderWorkerSet.
  nodes: 1
  dataParallelSize: 8
  args:
    - --enable-expert-parallel
    - --all2all-backend=deepep_low_latency
    - --enable-dbo
    - --enable-eplb
    - --eplb-config.num_redundant_experts=16
    - --max-num-seqs=128
  sharedMemory: 16Gi
  resources:
    requests: {cpu: "32", memory: 512Gi}
  # The context workers decode while the group is replaced.
  rollingUpdate: {maxSurge: 0, maxUnavailable: 1}
