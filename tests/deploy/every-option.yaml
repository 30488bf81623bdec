# Turns on what the examples leave off.
image: {repository: registry.example/baton, tag: "1", pullSecrets: [pull]}
listenHost: 0.0.0.0
env: [{name: UCX_TLS, value: all}, {name: HF_HOME, value: /models/hub}]
secrets:
  {apiKeys: [first, second], adminKey: admin, workerToken: workers, redisPassword: store, hubToken: hub, keysSecret: teams}
clusterTls: {existingSecret: baton-tls}
router:
  processes: 3
  autoscaling: {enabled: true}
context:
  env: [{name: UCX_TLS, value: "rc,cuda_copy"}]
  autoscaling: {enabled: true}
  podAnnotations: {k8s.v1.cni.cncf.io/networks: rdma}
  podSpec:
    nodeSelector: {pool: prefill}
    tolerations: [{key: nvidia.com/gpu, operator: Exists}]
generation:
  tensorParallelSize: 4
  autoscaling: {enabled: true}
  disruptionBudget: {maxUnavailable: 25%}
  resources:
    limits: {memory: 64Gi}
autoscaler: {kind: hpa}
modelCache: {createClaim: true, storageClass: shared}
fileStore: {existingClaim: files}
kvCache: {ram: 1Gi, existingClaim: kv, diskSize: 50Gi}
rdma:
  resources: {rdma/ib: 1}
service: {type: LoadBalancer, annotations: {example.com/internal: "true"}}
ingress: {enabled: true, className: edge, host: llm.example.com, tlsSecret: llm, annotations: {example.com/a: b}}
httpRoute: {enabled: true, parentRefs: [{name: edge}], hostnames: [llm.example.com]}
networkPolicy:
  clients: [{namespaceSelector: {matchLabels: {kubernetes.io/metadata.name: apps}}}]
monitoring: {podMonitor: true, alerts: true, dashboard: true, labels: {release: prometheus}}
serviceAccount:
  annotations: {example.com/identity: baton}
