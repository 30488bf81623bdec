"""vLLM's CPU worker with the two patches that it needs to run data and expert parallelism at all."""

import torch
from vllm.v1.worker.cpu_worker import CPUWorker

from baton.engine.platform import patches


class PatchedCpuWorker(CPUWorker):
    def init_device(self) -> None:
        torch.compiler.set_stance("force_eager")  # or it compiles helpers in the first measured steps
        patches.add_collectives_for_experts()
        patches.run_only_local_experts()
        super().init_device()
