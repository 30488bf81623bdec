"""Models with random weights, for the tests in which it does not matter what a model says."""

from pathlib import Path

from harness.cluster import MODEL

_COMMON = {
    "vocab_size": 320,
    "hidden_size": 64,
    "intermediate_size": 128,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 8192,
    "initializer_range": 0.2,  # large enough that the next token depends on the whole context
    "tie_word_embeddings": False,
    "bos_token_id": 0,
    "eos_token_id": 0,
    "pad_token_id": 0,
}
WINDOW = 200
# The model type in transformers, and what sets it apart.
KINDS = {
    "dense": ("llama", {"head_dim": 32}),
    "experts": ("qwen3_moe", {"head_dim": 32, "num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 64}),
    "window": (
        "gemma3_text",
        {
            "head_dim": 32,
            "num_hidden_layers": 3,
            "sliding_window": WINDOW,
            "layer_types": ["sliding_attention", "sliding_attention", "full_attention"],
            "tie_word_embeddings": True,
        },
    ),
    "mla": (
        "deepseek_v2",
        {
            "num_key_value_heads": 4,
            "kv_lora_rank": 512,
            "q_lora_rank": None,
            "qk_rope_head_dim": 64,
            "qk_nope_head_dim": 128,
            "v_head_dim": 128,
            "first_k_dense_replace": 2,
            "n_routed_experts": 4,
            "num_experts_per_tok": 2,
        },
    ),
    "mamba": (
        "granitemoehybrid",
        {
            "hidden_size": 128,
            "num_hidden_layers": 3,
            "layer_types": ["mamba", "attention", "mamba"],
            "num_local_experts": 0,
            "shared_intermediate_size": 128,
            "attention_multiplier": 0.2,
            "mamba_n_heads": 8,
            "mamba_d_head": 32,
            "mamba_d_state": 16,
            "mamba_chunk_size": 64,
        },
    ),
}
KINDS["mla experts"] = (
    "deepseek_v2",
    KINDS["mla"][1]
    | {"first_k_dense_replace": 1, "moe_intermediate_size": 64, "n_shared_experts": 1, "n_group": 1, "topk_group": 1},
)


def build_model(kind: str, folder: Path) -> Path:
    """With a tokenizer of single bytes."""
    return _build(kind, folder, _byte_tokenizer())


def build_chat_model(folder: Path, kind: str = "dense", **changes) -> Path:
    """With the tokenizer and chat template of the default model."""
    from transformers import AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(MODEL)
    return _build(kind, folder, tokenizer, vocab_size=len(tokenizer), eos_token_id=tokenizer.eos_token_id, **changes)


def _build(kind: str, folder: Path, tokenizer, **changes) -> Path:
    import torch
    from transformers import AutoConfig, AutoModelForCausalLM

    model_type, fields = KINDS[kind]
    torch.manual_seed(0)
    config = AutoConfig.for_model(model_type, **_COMMON | fields | changes)
    AutoModelForCausalLM.from_config(config).save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return folder


def _byte_tokenizer():
    from tokenizers import Tokenizer, decoders, models, pre_tokenizers
    from transformers import PreTrainedTokenizerFast

    tokens = ["<end>", *sorted(pre_tokenizers.ByteLevel.alphabet())]
    tokens += [f"<{spare}>" for spare in range(len(tokens), _COMMON["vocab_size"])]
    tokenizer = Tokenizer(models.BPE({token: index for index, token in enumerate(tokens)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    return PreTrainedTokenizerFast(tokenizer_object=tokenizer, eos_token="<end>")
