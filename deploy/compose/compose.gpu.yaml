# Laid over compose.yaml: the CUDA image, and one GPU for each worker.

# CUDA IPC needs workers that share their PID and IPC namespaces and can reach each other's GPUs. Otherwise KV goes by TCP.
x-gpu-worker: &gpu-worker
  image: baton:0.1.0-cuda
  pid: service:namespaces
  ipc: service:namespaces
  shm_size: !reset null
  deploy:
    resources:
      reservations:
        devices:
          - {driver: nvidia, capabilities: [gpu], count: all}

services:
  router:
    image: baton:0.1.0-cuda
    build:
      args: {DEVICE: cuda}

  # Holds the namespaces, so that either worker can restart alone.
  namespaces:
    image: redis:7.4-alpine
    entrypoint: [sleep, infinity]
    init: true
    ipc: shareable
    shm_size: ${SHM_SIZE:-4gb}
    network_mode: none
    restart: unless-stopped

  context:
    <<: *gpu-worker
    environment:
      CUDA_VISIBLE_DEVICES: ${CONTEXT_GPU:-0}

  generation:
    <<: *gpu-worker
    environment:
      CUDA_VISIBLE_DEVICES: ${GENERATION_GPU:-1}
