name: baton

x-baton: &baton
  image: baton:0.1.0-cpu
  pull_policy: never
  init: true
  restart: unless-stopped
  stop_grace_period: 35s
  depends_on: [redis]
  volumes: [models:/models]
  environment:
    BATON_REDIS: redis://redis:6379
    BATON_MODEL:
    BATON_API_KEY:
    BATON_KV_RAM:
    BATON_KV_DISK:
    BATON_KV_DISK_SIZE:
    HF_TOKEN:

x-worker: &worker
  <<: *baton
  shm_size: ${SHM_SIZE:-2gb}
  volumes: [models:/models, kv:/kv]
  # Each replica advertises its own address, which only the running container knows.
  entrypoint: [sh, -c, 'exec baton "$$@" --advertise-host "$$(hostname -i | cut -d " " -f 1)"', baton]
  healthcheck:
    test: [CMD, curl, --fail, --silent, "http://127.0.0.1:9001/health"]
    start_period: 30m
    interval: 5s

services:
  router:
    <<: *baton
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
    command: [redis-server, --save, "", --maxmemory, 512mb, --maxmemory-policy, volatile-lru]
    restart: unless-stopped

  prometheus:
    image: prom/prometheus:v3.5.0
    restart: unless-stopped
    ports: ["127.0.0.1:9090:9090"]
    volumes:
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
