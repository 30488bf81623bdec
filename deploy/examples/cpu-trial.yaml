# A small model on any cluster with 3 cores and 9 GiB to spare, and 1 core and 3 GiB more for each worker being replaced.
device: cpu
model: HuggingFaceTB/SmolLM2-135M-Instruct

router:
  replicas: 1
  resources:
    requests: {cpu: 500m, memory: 1536Mi}

context: &worker
  args: [--kv-cache-cap=1GB]
  sharedMemory: 256Mi
  resources:
    requests: {cpu: "1", memory: 3Gi}

generation: *worker
