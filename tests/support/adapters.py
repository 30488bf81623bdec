"""Tiny random LoRA adapters, and what the model says with some merged into its weights."""

import itertools
import json
from pathlib import Path

import numpy as np
from safetensors.numpy import load_file, save_file

_SPREAD = 0.12


def _shapes(config) -> dict[str, tuple[int, int]]:
    """The outputs and inputs of each module that an adapter may change."""
    return {
        "self_attn.v_proj": (config.num_key_value_heads * config.head_dim, config.hidden_size),
        "self_attn.q_proj": (config.num_attention_heads * config.head_dim, config.hidden_size),
        "mlp.down_proj": (config.hidden_size, config.intermediate_size),
    }


def make_adapter(model: str | Path, folder: Path, seed: int, rank=8, modules=("self_attn.v_proj",)) -> str:
    """It changes the value projections, so KV from other weights would change its answers."""
    from transformers import AutoConfig

    base = AutoConfig.from_pretrained(model)
    rng, tensors = np.random.default_rng(seed), {}
    for layer, module in itertools.product(range(base.num_hidden_layers), modules):
        name, (outputs, inputs) = f"base_model.model.model.layers.{layer}.{module}", _shapes(base)[module]
        tensors[f"{name}.lora_A.weight"] = rng.normal(0, _SPREAD, (rank, inputs)).astype(np.float32)
        tensors[f"{name}.lora_B.weight"] = rng.normal(0, _SPREAD, (outputs, rank)).astype(np.float32)
    folder.mkdir(parents=True, exist_ok=True)
    save_file(tensors, folder / "adapter_model.safetensors")
    targets = [module.rpartition(".")[2] for module in modules]
    config = {"peft_type": "LORA", "r": rank, "lora_alpha": 8, "target_modules": targets, "bias": "none"}
    (folder / "adapter_config.json").write_text(json.dumps(config))
    return str(folder)


def make_wide_adapter(model: str | Path, folder: Path) -> str:
    """Of another rank, and so another scaling, and on more modules."""
    return make_adapter(model, folder, 7, rank=4, modules=("self_attn.v_proj", "self_attn.q_proj", "mlp.down_proj"))


def merged_model(base: Path, scales: dict[str, float]):
    """In Transformers. The scales are by the adapters' folders."""
    import torch
    from transformers import AutoModelForCausalLM

    model = AutoModelForCausalLM.from_pretrained(base, dtype=torch.float32)
    with torch.no_grad():
        for adapter, scale in scales.items():
            tensors = load_file(Path(adapter, "adapter_model.safetensors"))
            config = json.loads(Path(adapter, "adapter_config.json").read_text())
            for name in (name for name in tensors if "lora_A" in name):
                weight = model.get_parameter(name.removeprefix("base_model.model.").replace(".lora_A", ""))
                change = torch.from_numpy(tensors[name.replace("lora_A", "lora_B")] @ tensors[name])
                weight += change * scale * config["lora_alpha"] / config["r"]
    return model


def merged_logprobs(base: Path, scales: dict[str, float], prompt: list[int], output: list[int]) -> list[float]:
    """Of each output token."""
    import torch

    with torch.no_grad():
        model = merged_model(base, scales)
        logprobs = model(torch.tensor([prompt + output])).logits[0, len(prompt) - 1 : -1].log_softmax(-1)
    return logprobs[range(len(output)), output].tolist()
