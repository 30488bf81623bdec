"""vLLM's API server, without two delays that change no answer: a second import of vLLM, and compiling helpers."""

import os

import torch
from vllm.entrypoints.launchers.api_server.entry import main
from vllm.utils import system_utils

if __name__ == "__main__":
    torch.compiler.set_stance("force_eager")
    system_utils._maybe_force_spawn = lambda: os.environ.update(VLLM_WORKER_MULTIPROC_METHOD="fork")
    main()
