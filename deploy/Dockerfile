# From the repository root:
#   docker build -f deploy/Dockerfile --build-arg DEVICE=cuda -t baton:0.1.0-cuda .
ARG DEVICE=cuda
ARG VLLM_VERSION=0.32.0

FROM vllm/vllm-openai:v${VLLM_VERSION} AS cuda
FROM vllm/vllm-openai-cpu:v${VLLM_VERSION} AS cpu

FROM ${DEVICE}
RUN --mount=type=bind,target=/src,rw cd /src && UV_NO_CACHE=1 python3 deploy/install_beside_vllm.py
RUN useradd --uid 10001 --user-group --no-log-init --no-create-home --home-dir /models baton \
    && install -d -o baton -g baton /models /kv /files

# Compilers keep their caches under HOME, so they last as long as the models' volume.
ENV HOME=/models HF_HOME=/models BATON_HOST=0.0.0.0
USER 10001:10001
WORKDIR /tmp
EXPOSE 8000 8001
ENTRYPOINT ["baton"]
CMD ["up"]
