# Made from the Helm chart by scripts/render-manifests. Do not edit.
---
# Source: baton/templates/network-policies.yaml
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: baton-router
  labels:
    app.kubernetes.io/name: baton
    app.kubernetes.io/instance: "baton"
    app.kubernetes.io/version: "0.1.0"
spec:
  podSelector:
    matchLabels:
      app.kubernetes.io/name: baton
      app.kubernetes.io/instance: "baton"
    matchExpressions:
      - key: app.kubernetes.io/component
        operator: In
        values: ["router"]
  policyTypes: [Ingress]
  ingress:
    - ports: [{port: 8000}, {port: 8001}]
    - ports:
        - port: 9100
      from:
        - namespaceSelector:
            matchLabels:
              kubernetes.io/metadata.name: monitoring
---
# Source: baton/templates/network-policies.yaml
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: baton-workers
  labels:
    app.kubernetes.io/name: baton
    app.kubernetes.io/instance: "baton"
    app.kubernetes.io/version: "0.1.0"
spec:
  podSelector:
    matchLabels:
      app.kubernetes.io/name: baton
      app.kubernetes.io/instance: "baton"
    matchExpressions:
      - key: app.kubernetes.io/component
        operator: In
        values: ["context","generation","further-worker"]
  policyTypes: [Ingress]
  ingress:
    - ports:
        - port: 9000
      from:
        - podSelector:
            matchLabels:
              app.kubernetes.io/name: baton
              app.kubernetes.io/instance: "baton"
            matchExpressions:
              - key: app.kubernetes.io/component
                operator: In
                values: ["router"]
    # Every port, since UCX and the ranks of a worker that spans nodes pick their own.
    - from:
        - podSelector:
            matchLabels:
              app.kubernetes.io/name: baton
              app.kubernetes.io/instance: "baton"
            matchExpressions:
              - key: app.kubernetes.io/component
                operator: In
                values: ["context","generation","further-worker"]
    - ports:
        - port: 9001
      from:
        - namespaceSelector:
            matchLabels:
              kubernetes.io/metadata.name: monitoring
---
# Source: baton/templates/network-policies.yaml
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: baton-redis
  labels:
    app.kubernetes.io/name: baton
    app.kubernetes.io/instance: "baton"
    app.kubernetes.io/version: "0.1.0"
spec:
  podSelector:
    matchLabels:
      app.kubernetes.io/name: baton
      app.kubernetes.io/instance: "baton"
    matchExpressions:
      - key: app.kubernetes.io/component
        operator: In
        values: ["redis"]
  policyTypes: [Ingress]
  ingress:
    - ports: [{port: 6379}]
      from:
        - podSelector:
            matchLabels:
              app.kubernetes.io/name: baton
              app.kubernetes.io/instance: "baton"
            matchExpressions:
              - key: app.kubernetes.io/component
                operator: In
                values: ["router","context","generation","further-worker","redis"]

---
# Source: baton/templates/disruption-budgets.yaml
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: baton-router
  labels:
    app.kubernetes.io/name: baton
    app.kubernetes.io/instance: "baton"
    app.kubernetes.io/version: "0.1.0"
spec:
  maxUnavailable: 1
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchExpressions:
    - key: app.kubernetes.io/component
      operator: In
      values:
      - router
    matchLabels:
      app.kubernetes.io/instance: baton
      app.kubernetes.io/name: baton
---
# Source: baton/templates/disruption-budgets.yaml
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: baton-context
  labels:
    app.kubernetes.io/name: baton
    app.kubernetes.io/instance: "baton"
    app.kubernetes.io/version: "0.1.0"
spec:
  maxUnavailable: 1
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchExpressions:
    - key: app.kubernetes.io/component
      operator: In
      values:
      - context
    matchLabels:
      app.kubernetes.io/instance: baton
      app.kubernetes.io/name: baton
---
# Source: baton/templates/disruption-budgets.yaml
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: baton-generation
  labels:
    app.kubernetes.io/name: baton
    app.kubernetes.io/instance: "baton"
    app.kubernetes.io/version: "0.1.0"
spec:
  maxUnavailable: 1
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchExpressions:
    - key: app.kubernetes.io/component
      operator: In
      values:
      - generation
    matchLabels:
      app.kubernetes.io/instance: baton
      app.kubernetes.io/name: baton

---
# Source: baton/templates/generated-secret.yaml
apiVersion: v1
kind: ServiceAccount
metadata:
  name: baton-generated
  labels:
    app.kubernetes.io/name: baton
    app.kubernetes.io/instance: "baton"
    app.kubernetes.io/version: "0.1.0"
---
# Source: baton/templates/service-account.yaml
apiVersion: v1
kind: ServiceAccount
metadata:
  name: baton
  labels:
    app.kubernetes.io/name: baton
    app.kubernetes.io/instance: "baton"
    app.kubernetes.io/version: "0.1.0"
automountServiceAccountToken: false

---
# Source: baton/templates/generated-secret.yaml
apiVersion: v1
kind: Secret
metadata:
  name: baton-generated
  labels:
    app.kubernetes.io/name: baton
    app.kubernetes.io/instance: "baton"
    app.kubernetes.io/version: "0.1.0"
# Manifests from `helm template` are committed and applied again, so they hold no secret. The Job fills this in once.
---
# Source: baton/templates/router-model.yaml
apiVersion: v1
kind: ConfigMap
metadata:
  name: baton-model
  labels:
    app.kubernetes.io/name: baton
    app.kubernetes.io/instance: "baton"
    app.kubernetes.io/version: "0.1.0"
data:
  model: "HuggingFaceTB/SmolLM2-135M-Instruct"
  args: ""
  rollout: "11654e28"

---
# Source: baton/templates/redis.yaml
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: baton-redis
  labels:
    app.kubernetes.io/name: baton
    app.kubernetes.io/instance: "baton"
    app.kubernetes.io/version: "0.1.0"
  annotations:
    helm.sh/resource-policy: keep
spec:
  accessModes: [ReadWriteOnce]
  resources:
    requests:
      storage: 4Gi
---
# Source: baton/templates/generated-secret.yaml
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: baton-generated
  labels:
    app.kubernetes.io/name: baton
    app.kubernetes.io/instance: "baton"
    app.kubernetes.io/version: "0.1.0"
rules:
  - {apiGroups: [""], resources: [secrets], resourceNames: [baton-generated], verbs: [get, patch]}
---
# Source: baton/templates/generated-secret.yaml
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: baton-generated
  labels:
    app.kubernetes.io/name: baton
    app.kubernetes.io/instance: "baton"
    app.kubernetes.io/version: "0.1.0"
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: baton-generated}
subjects:
  - {kind: ServiceAccount, name: baton-generated}
---
# Source: baton/templates/redis.yaml
apiVersion: v1
kind: Service
metadata:
  name: baton-redis
  labels:
    app.kubernetes.io/name: baton
    app.kubernetes.io/instance: "baton"
    app.kubernetes.io/version: "0.1.0"
spec:
  selector:
    app.kubernetes.io/name: baton
    app.kubernetes.io/instance: "baton"
    app.kubernetes.io/component: redis
  ports:
    - {name: redis, port: 6379, targetPort: redis}
---
# Source: baton/templates/service.yaml
apiVersion: v1
kind: Service
metadata:
  name: baton
  labels:
    app.kubernetes.io/name: baton
    app.kubernetes.io/instance: "baton"
    app.kubernetes.io/version: "0.1.0"
spec:
  type: ClusterIP
  ipFamilyPolicy: PreferDualStack
  selector:
    app.kubernetes.io/name: baton
    app.kubernetes.io/instance: "baton"
    app.kubernetes.io/component: router
  ports:
    - {name: http, port: 8000, targetPort: http}
    - {name: grpc, port: 8001, targetPort: grpc, appProtocol: kubernetes.io/h2c}

---
# Source: baton/templates/deployments.yaml
apiVersion: apps/v1
kind: Deployment
metadata:
  name: baton-router
  labels:
    app.kubernetes.io/name: baton
    app.kubernetes.io/instance: "baton"
    app.kubernetes.io/version: "0.1.0"
    app.kubernetes.io/component: router
spec:
  replicas: 1
  progressDeadlineSeconds: 2400
  strategy:
    type: RollingUpdate
    rollingUpdate:
      maxSurge: 100%
      maxUnavailable: 0
  selector:
    matchLabels:
      app.kubernetes.io/name: baton
      app.kubernetes.io/instance: "baton"
      app.kubernetes.io/component: router
  template:
    metadata:
      labels:
        app.kubernetes.io/component: router
        app.kubernetes.io/instance: baton
        app.kubernetes.io/name: baton
        app.kubernetes.io/version: 0.1.0
    spec:
      automountServiceAccountToken: false
      enableServiceLinks: false
      securityContext:
        fsGroup: 10001
        fsGroupChangePolicy: OnRootMismatch
        runAsGroup: 10001
        runAsNonRoot: true
        runAsUser: 10001
        seccompProfile:
          type: RuntimeDefault
      serviceAccountName: baton
      shareProcessNamespace: true
      topologySpreadConstraints:
      - labelSelector:
          matchExpressions:
          - key: app.kubernetes.io/component
            operator: In
            values:
            - router
          matchLabels:
            app.kubernetes.io/instance: baton
            app.kubernetes.io/name: baton
        maxSkew: 1
        topologyKey: kubernetes.io/hostname
        whenUnsatisfiable: ScheduleAnyway
      terminationGracePeriodSeconds: 135
      containers:
        - name: router
          image: baton:0.1.0-cpu
          imagePullPolicy: IfNotPresent
          command: [baton, router]
          args:
            - "--model=$(MODEL)"
            - "--cluster=baton-baton"
            - "--rollout=$(MODEL_ROLLOUT)"
            - "--lineage=main"
            - "--id=$(POD_NAME)"
            - "--host=::"
            - "--advertise-host=$(POD_IP)"
            - "--drain-seconds=120"
            - "--port=8000"
            - "--grpc-port=8001"
            - "--metrics-port=9100"
            - "--processes=1"
            - "--worker-flags=any"
          env:
            - name: POD_NAME
              valueFrom:
                fieldRef:
                  fieldPath: metadata.name
            - name: POD_IP
              valueFrom:
                fieldRef:
                  fieldPath: status.podIP
            - name: HOME
              value: /models
            - name: HF_HOME
              value: /models
            - name: BATON_WORKER_TOKEN
              valueFrom:
                secretKeyRef:
                  key: worker-token
                  name: baton-generated
                  optional: false
            - name: REDIS_PASSWORD
              valueFrom:
                secretKeyRef:
                  key: redis-password
                  name: baton-generated
                  optional: false
            - name: BATON_REDIS
              value: redis://:$(REDIS_PASSWORD)@baton-redis:6379
            - name: BATON_MODEL_ARGS
              valueFrom:
                configMapKeyRef:
                  key: args
                  name: baton-model
            - name: MODEL
              valueFrom:
                configMapKeyRef:
                  key: model
                  name: baton-model
            - name: MODEL_ROLLOUT
              valueFrom:
                configMapKeyRef:
                  key: rollout
                  name: baton-model
            - name: NVIDIA_VISIBLE_DEVICES
              value: void
          ports:
            - containerPort: 8000
              name: http
            - containerPort: 8001
              name: grpc
            - containerPort: 9100
              name: metrics-0
          resources:
            requests:
              cpu: 500m
              memory: 1536Mi
          lifecycle:
            # Connections still arrive until every node has dropped the pod from the Service.
            preStop:
              exec:
                command: [sleep, "5"]
          # /health keeps a new router out of the Service until it has a worker.
          startupProbe:
            httpGet: {path: /health, port: http}
            periodSeconds: 2
            timeoutSeconds: 2
            failureThreshold: 900
            terminationGracePeriodSeconds: 135
          # Not /health: with every worker gone, a router should still queue requests and say why.
          readinessProbe:
            httpGet: {path: /ready, port: http}
            periodSeconds: 5
            timeoutSeconds: 5
          livenessProbe:
            httpGet: {path: /live, port: http}
            periodSeconds: 10
            timeoutSeconds: 5
            failureThreshold: 6
            terminationGracePeriodSeconds: 135
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities:
              drop: [ALL]
          volumeMounts:
            - {name: models, mountPath: /models}
            - {name: tmp, mountPath: /tmp}
            - {name: shm, mountPath: /dev/shm}
      volumes:
        - name: models
          emptyDir: {}
        - name: tmp
          emptyDir: {}
        - name: shm
          emptyDir:
            medium: Memory
            sizeLimit: 64Mi
---
# Source: baton/templates/deployments.yaml
apiVersion: apps/v1
kind: Deployment
metadata:
  name: baton-context
  labels:
    app.kubernetes.io/name: baton
    app.kubernetes.io/instance: "baton"
    app.kubernetes.io/version: "0.1.0"
    app.kubernetes.io/component: context
spec:
  replicas: 1
  # Keeps the old worker until the other routers have caught up with the first that accepted its successor.
  minReadySeconds: 30
  progressDeadlineSeconds: 2400
  strategy:
    type: RollingUpdate
    rollingUpdate:
      maxSurge: 1
      maxUnavailable: 0
  selector:
    matchLabels:
      app.kubernetes.io/name: baton
      app.kubernetes.io/instance: "baton"
      app.kubernetes.io/component: context
  template:
    metadata:
      labels:
        app.kubernetes.io/component: context
        app.kubernetes.io/instance: baton
        app.kubernetes.io/name: baton
        app.kubernetes.io/version: 0.1.0
    spec:
      automountServiceAccountToken: false
      enableServiceLinks: false
      securityContext:
        fsGroup: 10001
        fsGroupChangePolicy: OnRootMismatch
        runAsGroup: 10001
        runAsNonRoot: true
        runAsUser: 10001
        seccompProfile:
          type: RuntimeDefault
      serviceAccountName: baton
      shareProcessNamespace: true
      topologySpreadConstraints:
      - labelSelector:
          matchExpressions:
          - key: app.kubernetes.io/component
            operator: In
            values:
            - context
          matchLabels:
            app.kubernetes.io/instance: baton
            app.kubernetes.io/name: baton
        maxSkew: 1
        topologyKey: kubernetes.io/hostname
        whenUnsatisfiable: ScheduleAnyway
      # A worker exits within drainSeconds, unless it finishes the streams of a version that is being replaced.
      terminationGracePeriodSeconds: 1810
      containers:
        - name: context
          image: baton:0.1.0-cpu
          imagePullPolicy: IfNotPresent
          command: [baton, context]
          args:
            - "--model=HuggingFaceTB/SmolLM2-135M-Instruct"
            - "--cluster=baton-baton"
            - "--rollout=11654e28"
            - "--lineage=main"
            - "--id=$(POD_NAME)"
            - "--host=::"
            - "--advertise-host=$(POD_IP)"
            - "--drain-seconds=25"
            - "--port=9000"
            - "--http-port=9001"
            - "--kv-port=9002"
            - "--tensor-parallel-size=1"
            - "--kv-cache-cap=1GB"
          env:
            - name: POD_NAME
              valueFrom:
                fieldRef:
                  fieldPath: metadata.name
            - name: POD_IP
              valueFrom:
                fieldRef:
                  fieldPath: status.podIP
            - name: HOME
              value: /models
            - name: HF_HOME
              value: /models
            - name: BATON_WORKER_TOKEN
              valueFrom:
                secretKeyRef:
                  key: worker-token
                  name: baton-generated
                  optional: false
            - name: REDIS_PASSWORD
              valueFrom:
                secretKeyRef:
                  key: redis-password
                  name: baton-generated
                  optional: false
            - name: BATON_REDIS
              value: redis://:$(REDIS_PASSWORD)@baton-redis:6379
            - name: OMP_NUM_THREADS
              valueFrom:
                resourceFieldRef:
                  resource: requests.cpu
          ports:
            - containerPort: 9000
              name: grpc
            - containerPort: 9001
              name: http
            - containerPort: 9002
              name: kv
          resources:
            requests:
              cpu: "1"
              memory: 3Gi
          startupProbe:
            httpGet: {path: /health, port: http}
            periodSeconds: 2
            timeoutSeconds: 2
            failureThreshold: 900
            terminationGracePeriodSeconds: 35
          # Passes once a router gives the worker requests, so a version that fails its test stops the rollout.
          readinessProbe:
            httpGet: {path: /ready, port: http}
            periodSeconds: 5
            timeoutSeconds: 5
          livenessProbe:
            httpGet: {path: /live, port: http}
            periodSeconds: 10
            timeoutSeconds: 5
            failureThreshold: 6
            terminationGracePeriodSeconds: 35
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities:
              drop: [ALL]
          volumeMounts:
            - {name: models, mountPath: /models}
            - {name: tmp, mountPath: /tmp}
            - {name: shm, mountPath: /dev/shm}
      volumes:
        - name: models
          emptyDir: {}
        - name: tmp
          emptyDir: {}
        - name: shm
          emptyDir:
            medium: Memory
            sizeLimit: 256Mi
---
# Source: baton/templates/deployments.yaml
apiVersion: apps/v1
kind: Deployment
metadata:
  name: baton-generation
  labels:
    app.kubernetes.io/name: baton
    app.kubernetes.io/instance: "baton"
    app.kubernetes.io/version: "0.1.0"
    app.kubernetes.io/component: generation
spec:
  replicas: 1
  # Keeps the old worker until the other routers have caught up with the first that accepted its successor.
  minReadySeconds: 30
  progressDeadlineSeconds: 2400
  strategy:
    type: RollingUpdate
    rollingUpdate:
      maxSurge: 1
      maxUnavailable: 0
  selector:
    matchLabels:
      app.kubernetes.io/name: baton
      app.kubernetes.io/instance: "baton"
      app.kubernetes.io/component: generation
  template:
    metadata:
      labels:
        app.kubernetes.io/component: generation
        app.kubernetes.io/instance: baton
        app.kubernetes.io/name: baton
        app.kubernetes.io/version: 0.1.0
    spec:
      automountServiceAccountToken: false
      enableServiceLinks: false
      securityContext:
        fsGroup: 10001
        fsGroupChangePolicy: OnRootMismatch
        runAsGroup: 10001
        runAsNonRoot: true
        runAsUser: 10001
        seccompProfile:
          type: RuntimeDefault
      serviceAccountName: baton
      shareProcessNamespace: true
      topologySpreadConstraints:
      - labelSelector:
          matchExpressions:
          - key: app.kubernetes.io/component
            operator: In
            values:
            - generation
          matchLabels:
            app.kubernetes.io/instance: baton
            app.kubernetes.io/name: baton
        maxSkew: 1
        topologyKey: kubernetes.io/hostname
        whenUnsatisfiable: ScheduleAnyway
      # A worker exits within drainSeconds, unless it finishes the streams of a version that is being replaced.
      terminationGracePeriodSeconds: 1810
      containers:
        - name: generation
          image: baton:0.1.0-cpu
          imagePullPolicy: IfNotPresent
          command: [baton, generation]
          args:
            - "--model=HuggingFaceTB/SmolLM2-135M-Instruct"
            - "--cluster=baton-baton"
            - "--rollout=11654e28"
            - "--lineage=main"
            - "--id=$(POD_NAME)"
            - "--host=::"
            - "--advertise-host=$(POD_IP)"
            - "--drain-seconds=25"
            - "--port=9000"
            - "--http-port=9001"
            - "--kv-port=9002"
            - "--tensor-parallel-size=1"
            - "--kv-cache-cap=1GB"
          env:
            - name: POD_NAME
              valueFrom:
                fieldRef:
                  fieldPath: metadata.name
            - name: POD_IP
              valueFrom:
                fieldRef:
                  fieldPath: status.podIP
            - name: HOME
              value: /models
            - name: HF_HOME
              value: /models
            - name: BATON_WORKER_TOKEN
              valueFrom:
                secretKeyRef:
                  key: worker-token
                  name: baton-generated
                  optional: false
            - name: REDIS_PASSWORD
              valueFrom:
                secretKeyRef:
                  key: redis-password
                  name: baton-generated
                  optional: false
            - name: BATON_REDIS
              value: redis://:$(REDIS_PASSWORD)@baton-redis:6379
            - name: OMP_NUM_THREADS
              valueFrom:
                resourceFieldRef:
                  resource: requests.cpu
          ports:
            - containerPort: 9000
              name: grpc
            - containerPort: 9001
              name: http
            - containerPort: 9002
              name: kv
          resources:
            requests:
              cpu: "1"
              memory: 3Gi
          startupProbe:
            httpGet: {path: /health, port: http}
            periodSeconds: 2
            timeoutSeconds: 2
            failureThreshold: 900
            terminationGracePeriodSeconds: 35
          # Passes once a router gives the worker requests, so a version that fails its test stops the rollout.
          readinessProbe:
            httpGet: {path: /ready, port: http}
            periodSeconds: 5
            timeoutSeconds: 5
          livenessProbe:
            httpGet: {path: /live, port: http}
            periodSeconds: 10
            timeoutSeconds: 5
            failureThreshold: 6
            terminationGracePeriodSeconds: 35
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities:
              drop: [ALL]
          volumeMounts:
            - {name: models, mountPath: /models}
            - {name: tmp, mountPath: /tmp}
            - {name: shm, mountPath: /dev/shm}
      volumes:
        - name: models
          emptyDir: {}
        - name: tmp
          emptyDir: {}
        - name: shm
          emptyDir:
            medium: Memory
            sizeLimit: 256Mi

---
# Source: baton/templates/redis.yaml
apiVersion: apps/v1
kind: Deployment
metadata:
  name: baton-redis
  labels:
    app.kubernetes.io/name: baton
    app.kubernetes.io/instance: "baton"
    app.kubernetes.io/version: "0.1.0"
    app.kubernetes.io/component: redis
spec:
  replicas: 1
  strategy:
    # Two at once would write the same files, and each see half of the cluster.
    type: Recreate
  selector:
    matchLabels:
      app.kubernetes.io/name: baton
      app.kubernetes.io/instance: "baton"
      app.kubernetes.io/component: redis
  template:
    metadata:
      labels:
        app.kubernetes.io/name: baton
        app.kubernetes.io/instance: "baton"
        app.kubernetes.io/component: redis
    spec:
      automountServiceAccountToken: false
      enableServiceLinks: false
      securityContext:
        fsGroup: 10001
        fsGroupChangePolicy: OnRootMismatch
        runAsGroup: 10001
        runAsNonRoot: true
        runAsUser: 10001
        seccompProfile:
          type: RuntimeDefault
      serviceAccountName: baton
      shareProcessNamespace: true
      topologySpreadConstraints:
      - labelSelector:
          matchExpressions:
          - key: app.kubernetes.io/component
            operator: In
            values:
            - redis
          matchLabels:
            app.kubernetes.io/instance: baton
            app.kubernetes.io/name: baton
        maxSkew: 1
        topologyKey: kubernetes.io/hostname
        whenUnsatisfiable: ScheduleAnyway
      terminationGracePeriodSeconds: 10
      containers:
        - name: redis
          image: redis:7.4-alpine
          workingDir: /data
          command: [redis-server]
          args:
            - --save
            - ""
            - --appendonly
            - "yes"
            - --appendfsync
            - everysec
            - --maxmemory
            - 512mb
            - --maxmemory-policy
            - noeviction
            - --requirepass
            - $(REDIS_PASSWORD)
          env:
            - name: REDIS_PASSWORD
              valueFrom:
                secretKeyRef:
                  key: redis-password
                  name: baton-generated
                  optional: false
          ports:
            - {name: redis, containerPort: 6379}
          resources:
            requests:
              cpu: 100m
              memory: 1Gi
          readinessProbe:
            tcpSocket: {port: redis}
            periodSeconds: 2
          livenessProbe:
            tcpSocket: {port: redis}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities:
              drop: [ALL]
          volumeMounts:
            - {name: data, mountPath: /data}
      volumes:
        - name: data
          persistentVolumeClaim: {claimName: "baton-redis"}
---
# Source: baton/templates/generated-secret.yaml
apiVersion: batch/v1
kind: Job
metadata:
  # A Job's pod cannot change, so another pod makes another Job.
  name: baton-generated-5d44a0fd
  labels:
    app.kubernetes.io/name: baton
    app.kubernetes.io/instance: "baton"
    app.kubernetes.io/version: "0.1.0"
spec:
  template:
    metadata:
      labels:
        app.kubernetes.io/name: baton
        app.kubernetes.io/instance: "baton"
        app.kubernetes.io/component: secret-generator
    spec:
      securityContext:
        fsGroup: 10001
        fsGroupChangePolicy: OnRootMismatch
        runAsGroup: 10001
        runAsNonRoot: true
        runAsUser: 10001
        seccompProfile:
          type: RuntimeDefault
      serviceAccountName: baton-generated
      restartPolicy: OnFailure
      containers:
        - name: generate
          image: baton:0.1.0-cpu
          imagePullPolicy: IfNotPresent
          command:
            - python3
            - -c
            - |
              """Gives a Secret a random value for each key that it lacks. Takes a service account's folder, the name and the keys."""
              
              import os
              import secrets
              import ssl
              import sys
              from pathlib import Path
              
              import httpx
              
              account, name, keys = Path(sys.argv[1]), sys.argv[2], sys.argv[3:]
              url = httpx.URL(
                  scheme="https",
                  host=os.environ["KUBERNETES_SERVICE_HOST"],
                  port=int(os.environ["KUBERNETES_SERVICE_PORT"]),
                  path=f"/api/v1/namespaces/{(account / 'namespace').read_text()}/secrets/{name}",
              )
              with httpx.Client(
                  headers={"Authorization": f"Bearer {(account / 'token').read_text()}"},
                  verify=ssl.create_default_context(cafile=account / "ca.crt"),
                  trust_env=False,
              ) as api:
                  secret = api.get(url).raise_for_status().json()
                  patch = {
                      # With the version, a second Job fails and looks again, rather than replace what pods may have read.
                      "metadata": {"resourceVersion": secret["metadata"]["resourceVersion"]},
                      "stringData": {key: secrets.token_hex(24) for key in keys if key not in secret.get("data", {})},
                  }
                  api.patch(url, json=patch, headers={"Content-Type": "application/merge-patch+json"}).raise_for_status()
          args: ["/var/run/secrets/kubernetes.io/serviceaccount","baton-generated","worker-token","redis-password"]
          resources:
            requests: {cpu: 10m, memory: 64Mi}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities:
              drop: [ALL]
