name: baton

x-baton: &baton
  image: baton:0.1.0-cpu
  pull_policy: never
  init: true
  restart: unless-stopped
  stop_grace_period: 35s
  depends_on: [redis]
  environment: &environment
    BATON_MODEL:
    BATON_KV_RAM:
    BATON_KV_DISK:
    BATON_KV_DISK_SIZE:
    HF_TOKEN:

x-worker: &worker
  <<: *baton
  shm_size: ${SHM_SIZE:-2gb}
  volumes: [models:/models, kv:/kv, "secrets:/secrets/cluster:ro"]
  # Each replica advertises its own address, which only the running container knows.
  entrypoint:
    - sh
    - -aec
    - |
      . /secrets/cluster/baton.env
      exec baton "$$@" --advertise-host "$$(hostname -i | cut -d " " -f 1)"
    - baton
  healthcheck:
    test: [CMD, curl, --fail, --silent, "http://127.0.0.1:9001/health"]
    start_period: 30m
    interval: 5s

x-after-secrets: &after-secrets
  secrets: {condition: service_completed_successfully}

services:
  # Generates each secret once. The admin key has a volume of its own, which workers do not get.
  secrets:
    image: redis:7.4-alpine
    network_mode: none
    volumes: [secrets:/secrets/cluster, admin-key:/secrets/admin]
    environment:
      BATON_ADMIN_KEY:
    entrypoint:
      - sh
      - -ec
      - |
        cd /secrets
        for file in cluster/worker-token cluster/redis-password admin/generated-key; do
          [ -s $$file ] || od -An -N24 -tx1 /dev/urandom | tr -d ' \n' >$$file
        done
        printf %s "$${BATON_ADMIN_KEY:-$$(cat admin/generated-key)}" >admin/key
        echo "BATON_WORKER_TOKEN=$$(cat cluster/worker-token)" >cluster/draft
        echo "BATON_REDIS=redis://:$$(cat cluster/redis-password)@redis:6379" >>cluster/draft
        mv cluster/draft cluster/baton.env

  router:
    <<: *baton
    volumes: [models:/models, files:/files, "secrets:/secrets/cluster:ro", "admin-key:/secrets/admin:ro"]
    environment:
      <<: *environment
      BATON_FILE_STORE: /files
      BATON_API_KEY:
      BATON_ADMIN_KEY:
    # Without any key, the admin routes are as open as the rest.
    entrypoint:
      - sh
      - -aec
      - |
        . /secrets/cluster/baton.env
        case "$${BATON_API_KEY:+--api-key} $${BATON_KEYS:+--keys} $$*" in
          *--api[-_]key* | *--keys* | *--config*) BATON_ADMIN_KEY=$$(cat /secrets/admin/key) ;;
        esac
        exec baton "$$@"
      - baton
    build:
      context: ../..
      dockerfile: deploy/Dockerfile
      args: {DEVICE: cpu}
    command: router ${MODEL_ARGS:-} ${ROUTER_ARGS:-}
    ports: ["127.0.0.1:8000:8000", "127.0.0.1:8001:8001"]
    healthcheck:
      test: [CMD, curl, --fail, --silent, "http://127.0.0.1:8000/health"]
      start_period: 30m
      interval: 5s

  context:
    <<: *worker
    command: context ${MODEL_ARGS:-} ${CONTEXT_ARGS:-}

  generation:
    <<: *worker
    command: generation ${MODEL_ARGS:-} ${GENERATION_ARGS:-}

  redis:
    image: redis:7.4-alpine
    depends_on: *after-secrets
    volumes: [redis:/data, "secrets:/secrets/cluster:ro"]
    # The image's own entrypoint gives up root.
    entrypoint: [sh, -ec, 'exec docker-entrypoint.sh "$$@" --requirepass "$$(cat /secrets/cluster/redis-password)"', redis]
    command: redis-server --save "" --appendonly yes --appendfsync everysec --maxmemory 512mb --maxmemory-policy noeviction
    restart: unless-stopped

  prometheus:
    image: prom/prometheus:v3.5.0
    restart: unless-stopped
    depends_on: *after-secrets
    ports: ["127.0.0.1:9090:9090"]
    volumes:
      - admin-key:/etc/prometheus/admin:ro
      - ./prometheus.yaml:/etc/prometheus/prometheus.yml:ro
      - ../helm/baton/files/alerts.yaml:/etc/prometheus/alerts.yaml:ro

  grafana:
    image: grafana/grafana:12.1.0
    restart: unless-stopped
    ports: ["127.0.0.1:3000:3000"]
    environment:
      GF_AUTH_ANONYMOUS_ENABLED: "true"
      GF_DASHBOARDS_DEFAULT_HOME_DASHBOARD_PATH: /etc/grafana/dashboards/baton.json
    volumes:
      - ./grafana-datasource.yaml:/etc/grafana/provisioning/datasources/baton.yaml:ro
      - ./grafana-dashboards.yaml:/etc/grafana/provisioning/dashboards/baton.yaml:ro
      - ../helm/baton/files/dashboard.json:/etc/grafana/dashboards/baton.json:ro

volumes:
  models:
  kv:
  files:
  redis:
  secrets:
  admin-key:
