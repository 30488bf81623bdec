# Laid over compose.yaml: the CUDA image, and one GPU for each worker.
services:
  router:
    image: baton:0.1.0-cuda
    build:
      args: {DEVICE: cuda}

  context:
    image: baton:0.1.0-cuda
    deploy:
      resources:
        reservations:
          devices:
            - {driver: nvidia, capabilities: [gpu], device_ids: ["${CONTEXT_GPU:-0}"]}

  generation:
    image: baton:0.1.0-cuda
    deploy:
      resources:
        reservations:
          devices:
            - {driver: nvidia, capabilities: [gpu], device_ids: ["${GENERATION_GPU:-1}"]}
