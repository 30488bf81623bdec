modelArgs: [--max-model-len=4096]
generation: {replicas: 3, tensorParallelSize: 2, args: [--max-num-seqs=64], podSpec: {nodeSelector: {pool: gpu}}}
monitoring: {podMonitor: true}
models:
  - name: embed
    model: intfloat/e5-small-v2
    pooling: true
    generation: {autoscaling: {enabled: true, maxReplicas: 6}}
  - name: small
    model: distilbert/distilgpt2
    modelArgs: [--dtype=float32]
    context: {replicas: 2}
    generation: {disruptionBudget: {enabled: false}}
