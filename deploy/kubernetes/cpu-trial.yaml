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
    - ports: [{port: 9000}]
      from:
        - podSelector:
            matchLabels:
              app.kubernetes.io/name: baton
              app.kubernetes.io/instance: "baton"
            matchExpressions:
              - key: app.kubernetes.io/component
                operator: In
                values: ["router"]
    # Every port, since UCX picks its own.
    - from:
        - podSelector:
            matchLabels:
              app.kubernetes.io/name: baton
              app.kubernetes.io/instance: "baton"
            matchExpressions:
              - key: app.kubernetes.io/component
                operator: In
                values: ["context","generation","further-worker"]
    - ports: [{port: 9001}]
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
                values: ["router","context","generation","further-worker"]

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
            - "--model=HuggingFaceTB/SmolLM2-135M-Instruct"
            - "--cluster=baton-baton-3b791ae8"
            - "--id=$(POD_NAME)"
            - "--host=::"
            - "--advertise-host=$(POD_IP)"
            - "--drain-seconds=120"
            - "--port=8000"
            - "--grpc-port=8001"
            - "--metrics-port=9100"
            - "--processes=1"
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
            - name: BATON_REDIS
              value: redis://baton-redis:6379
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
          readinessProbe:
            httpGet: {path: /ready, port: http}
            periodSeconds: 5
            timeoutSeconds: 5
          livenessProbe:
            httpGet: {path: /live, port: http}
            periodSeconds: 10
            timeoutSeconds: 5
            failureThreshold: 6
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
          emptyDir: {medium: Memory, sizeLimit: 64Mi}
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
  # Keeps the old worker until routers have found its successor, or new routers have taken over a renamed cluster.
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
      terminationGracePeriodSeconds: 35
      containers:
        - name: context
          image: baton:0.1.0-cpu
          imagePullPolicy: IfNotPresent
          command: [baton, context]
          args:
            - "--model=HuggingFaceTB/SmolLM2-135M-Instruct"
            - "--cluster=baton-baton-3b791ae8"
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
            - name: BATON_REDIS
              value: redis://baton-redis:6379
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
          readinessProbe:
            httpGet: {path: /health, port: http}
            periodSeconds: 5
            timeoutSeconds: 5
          livenessProbe:
            httpGet: {path: /live, port: http}
            periodSeconds: 10
            timeoutSeconds: 5
            failureThreshold: 6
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
          emptyDir: {medium: Memory, sizeLimit: 256Mi}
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
  # Keeps the old worker until routers have found its successor, or new routers have taken over a renamed cluster.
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
      terminationGracePeriodSeconds: 35
      containers:
        - name: generation
          image: baton:0.1.0-cpu
          imagePullPolicy: IfNotPresent
          command: [baton, generation]
          args:
            - "--model=HuggingFaceTB/SmolLM2-135M-Instruct"
            - "--cluster=baton-baton-3b791ae8"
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
            - name: BATON_REDIS
              value: redis://baton-redis:6379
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
          readinessProbe:
            httpGet: {path: /health, port: http}
            periodSeconds: 5
            timeoutSeconds: 5
          livenessProbe:
            httpGet: {path: /live, port: http}
            periodSeconds: 10
            timeoutSeconds: 5
            failureThreshold: 6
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
          emptyDir: {medium: Memory, sizeLimit: 256Mi}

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
  # Two at once would each see half of the cluster.
  strategy:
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
          command: [redis-server]
          args:
            - --save
            - ""
            - --protected-mode
            - "no"
            - --maxmemory
            - 512mb
            - --maxmemory-policy
            - volatile-lru
          ports:
            - {name: redis, containerPort: 6379}
          resources:
            requests:
              cpu: 100m
              memory: 768Mi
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
