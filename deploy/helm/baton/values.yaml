# Hugging Face name of the model, or a folder under /models.
model: HuggingFaceTB/SmolLM2-135M-Instruct
# vLLM's flags that all services must agree on, such as --dtype and --max-model-len.
modelArgs: []
# Further models behind the same routers, each with one generation worker unless it says otherwise:
#   - name: embed                 # for its Kubernetes objects
#     model: intfloat/e5-small-v2
#     modelArgs: []
#     pooling: true               # scales by the share of its room in use, as it has no KV cache
#     generation: {replicas: 2}   # and `context`, with the same fields as below
models: []
# cuda or cpu. It picks the image tag, and whether workers ask for GPUs.
device: cuda
gpuResource: nvidia.com/gpu
# Prefix of the Redis keys. Default: the one that the installed release has, or else NAMESPACE-RELEASE.
clusterName: ""

image:
  repository: baton
  # Default: VERSION-DEVICE.
  tag: ""
  pullPolicy: IfNotPresent
  pullSecrets: []

# Flags and variables for all three services. Each service's own come after these.
args: []
env: []
# For all three services, such as adapters, a chat template or Redis's CA.
extraVolumes: []
extraVolumeMounts: []
# Use 0.0.0.0 where the nodes' kernel has no IPv6.
listenHost: "::"
# How long a service may take to download and load the model.
startupSeconds: 1800

# Allows an Ingress, an HTTPRoute, a NodePort or a LoadBalancer without any API key, so that anyone can use the model.
allowOpenAccess: false

# The worker token and Redis password are generated unless given, and so is the admin key once there are other keys.
secrets:
  # A Secret with api-keys, and any of worker-token, redis-password, admin-key and hub-token.
  existingSecret: ""
  apiKeys: []
  adminKey: ""
  workerToken: ""
  redisPassword: ""
  hubToken: ""
  # A Secret with the key keys.yaml, for --keys. Routers follow its changes.
  keysSecret: ""

clusterTls:
  # A Secret with tls.crt, tls.key and ca.crt for the DNS name "baton", as cert-manager writes it. It may be renewed.
  existingSecret: ""

router:
  replicas: 2
  processes: 1
  args: []
  env: []
  # A stopping router finishes its streams within this time.
  drainSeconds: 120
  resources:
    requests: {cpu: "1", memory: 2Gi}
  rollingUpdate: {maxSurge: 100%, maxUnavailable: 0}
  disruptionBudget: {enabled: true, maxUnavailable: 1}
  # The target is the share of the CPU request in use.
  autoscaling: {enabled: false, minReplicas: 2, maxReplicas: 8, target: 0.7}
  podAnnotations: {}
  podLabels: {}
  # Further fields of the pod spec, such as nodeSelector, tolerations or affinity.
  podSpec: {}

context:
  replicas: 1
  # A replica's GPUs are the product of these two and any --pipeline-parallel-size.
  tensorParallelSize: 1
  dataParallelSize: 1
  # The pods that divide a replica's GPUs. With more than one, the role is a LeaderWorkerSet.
  nodes: 1
  args: []
  env: []
  # A stopping worker's streams move to other workers within this time. Those of a replaced model get 30 minutes.
  drainSeconds: 25
  # The size of /dev/shm, besides kvCache.ram.
  sharedMemory: 2Gi
  resources:
    requests: {cpu: "2", memory: 8Gi}
  # Without a spare GPU, use {maxSurge: 0, maxUnavailable: 1}.
  rollingUpdate: {maxSurge: 1, maxUnavailable: 0}
  disruptionBudget: {enabled: true, maxUnavailable: 1}
  # For each worker, target is seconds of queued prefill, and queueTarget is requests that wait in the routers.
  autoscaling: {enabled: false, minReplicas: 1, maxReplicas: 4, target: 2, queueTarget: 4}
  podAnnotations: {}
  podLabels: {}
  podSpec: {}

generation:
  replicas: 1
  tensorParallelSize: 1
  dataParallelSize: 1
  nodes: 1
  args: []
  env: []
  drainSeconds: 25
  sharedMemory: 2Gi
  resources:
    requests: {cpu: "2", memory: 8Gi}
  rollingUpdate: {maxSurge: 1, maxUnavailable: 0}
  disruptionBudget: {enabled: true, maxUnavailable: 1}
  # The target is the share of the KV cache in use. With KEDA, minReplicas may be 0 for either role.
  autoscaling: {enabled: false, minReplicas: 1, maxReplicas: 4, target: 0.7, queueTarget: 4}
  podAnnotations: {}
  podLabels: {}
  podSpec: {}

autoscaler:
  # What scales the workers: keda, or hpa with the rules in deploy/examples/prometheus-adapter.yaml.
  kind: keda
  prometheusUrl: http://prometheus-operated.monitoring:9090
  # The job label of this release's series. Default: that of the PodMonitor.
  job: ""
  # Workers are slow to start, so they are kept this long after the load falls.
  scaleDownSeconds: 600

redis:
  # An external Redis; $(REDIS_PASSWORD) stands for the secret. Empty runs one in the release.
  url: ""
  image: redis:7.4-alpine
  maxMemory: 512mb
  # Give it at least four times maxMemory. The chart's own claim outlives `helm uninstall`.
  volume:
    existingClaim: ""
    size: 4Gi
    storageClass: ""
  # Redis can take twice maxMemory while it rewrites its file.
  resources:
    requests: {cpu: 100m, memory: 1Gi}
  podSpec: {}

# Mounted at /models as HF_HOME. With no claim, every pod downloads the model for itself.
modelCache:
  existingClaim: ""
  createClaim: false
  size: 100Gi
  storageClass: ""
  accessModes: [ReadWriteMany]

# Tiers below each worker's own KV cache.
kvCache:
  # For each worker, such as 32Gi. /dev/shm grows by this much, and it counts in the pod's memory.
  ram: ""
  # A claim for the disk tier. With ReadWriteMany, workers on all nodes share what it holds.
  existingClaim: ""
  # The most that the tier holds. Leave the claim a tenth more.
  diskSize: 100Gi

# Where the routers keep files and batches. All routers must see the same ones, so without either the Batch API is off.
fileStore:
  # A ReadWriteMany claim.
  existingClaim: ""
  # Or a bucket, such as s3://BUCKET/PREFIX. Give its credentials through router.env or serviceAccount.annotations.
  url: ""

rdma:
  # Added to every worker's limits, such as {rdma/ib: 1}.
  resources: {}

service:
  type: ClusterIP
  annotations: {}

ingress:
  enabled: false
  className: ""
  host: ""
  # The default keeps /admin and /metrics inside the cluster.
  paths: [/v1]
  tlsSecret: ""
  annotations: {}

httpRoute:
  enabled: false
  parentRefs: []
  hostnames: []
  paths: [/v1]

networkPolicy:
  enabled: true
  # Peers that may call the routers. Empty admits everyone.
  clients: []
  # Peers that may read the metrics ports. Empty admits no one.
  monitoring:
    - namespaceSelector:
        matchLabels: {kubernetes.io/metadata.name: monitoring}

monitoring:
  podMonitor: false
  interval: 15s
  # A PrometheusRule with the alerts. They cover every release that a Prometheus scrapes, so one copy is enough.
  alerts: false
  # A ConfigMap for Grafana's dashboard sidecar.
  dashboard: false
  # Labels by which Prometheus selects its PodMonitors and rules.
  labels: {}

serviceAccount:
  annotations: {}
