"""Tiny random LoRA adapters, and what the model says with one merged into its weights."""

import json
from pathlib import Path

import numpy as np
from safetensors.numpy import load_file, save_file

from harness.cluster import MODEL

_RANK, _LAYERS, _HIDDEN, _VALUES = 8, 30, 576, 192


def make_adapter(folder: Path, seed: int) -> str:
    """It changes the value projections, so KV from other weights would change its answers."""
    rng, tensors = np.random.default_rng(seed), {}
    for layer in range(_LAYERS):
        name = f"base_model.model.model.layers.{layer}.self_attn.v_proj"
        tensors[f"{name}.lora_A.weight"] = rng.normal(0, 0.12, (_RANK, _HIDDEN)).astype(np.float32)
        tensors[f"{name}.lora_B.weight"] = rng.normal(0, 0.12, (_VALUES, _RANK)).astype(np.float32)
    folder.mkdir(parents=True, exist_ok=True)
    save_file(tensors, folder / "adapter_model.safetensors")
    config = {"peft_type": "LORA", "r": _RANK, "lora_alpha": _RANK, "target_modules": ["v_proj"], "bias": "none"}
    (folder / "adapter_config.json").write_text(json.dumps(config))
    return str(folder)


def merged_logprobs(adapter: str | None, prompt: list[int], output: list[int]) -> list[float]:
    """Of each output token, by Transformers."""
    import torch
    from transformers import AutoModelForCausalLM

    model = AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)
    tensors = load_file(Path(adapter, "adapter_model.safetensors")) if adapter else {}
    with torch.no_grad():
        for name in (name for name in tensors if "lora_A" in name):
            weight = model.get_parameter(name.removeprefix("base_model.model.").replace(".lora_A", ""))
            weight += torch.from_numpy(tensors[name.replace("lora_A", "lora_B")] @ tensors[name])
        logprobs = model(torch.tensor([prompt + output])).logits[0, len(prompt) - 1 : -1].log_softmax(-1)
    return logprobs[range(len(output)), output].tolist()
