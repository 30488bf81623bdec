# A worker that is split between nodes, a data-parallel group on several, and a further model with pipeline stages.
context: {nodes: 2, tensorParallelSize: 16}
generation: {nodes: 2, dataParallelSize: 4, tensorParallelSize: 2, autoscaling: {enabled: true}}
models:
  - {name: staged, model: staged, generation: {nodes: 3, args: [-pp=3]}}
  - {name: small, model: small}
kvCache: {ram: 1Gi, existingClaim: kv}
monitoring: {podMonitor: true}
