"""The variables with which vLLM's CPU build takes a GPU's code paths."""

from harness.programs import ENVIRONMENT, ROOT

_PATHS = str(ROOT / "tests/support/gpu_defaults"), ENVIRONMENT.get("PYTHONPATH")
AS_ON_GPUS = ENVIRONMENT | {"PYTHONPATH": ":".join(filter(None, _PATHS))}
ON_V2 = AS_ON_GPUS | {"VLLM_USE_V2_MODEL_RUNNER": "1", "TRITON_INTERPRET": "1"}
