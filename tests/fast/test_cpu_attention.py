"""Prefill attention through torch gives what vLLM's own CPU kernel gives."""

import random
from itertools import accumulate
from types import SimpleNamespace

import pytest
import torch
from vllm.platforms import current_platform
from vllm.v1.attention.backend import CommonAttentionMetadata
from vllm.v1.attention.backends import cpu_attn
from vllm.v1.attention.backends.cpu_attn import CPUAttentionBackend

from baton.engine.platform.cpu_attention import SplitBackend, SplitMetadata

HEADS, KV_HEADS, BLOCKS = 6, 2, 128
LAYER = SimpleNamespace(isa="vec", _k_scale_float=1.0, _v_scale_float=1.0)


@pytest.fixture(autouse=True)
def vllm_config(monkeypatch):
    current_platform.import_kernels()
    config = SimpleNamespace(model_config=SimpleNamespace(dtype=torch.float32))
    monkeypatch.setattr(cpu_attn, "get_current_vllm_config", lambda: config)


def attend(backend, requests, size=64, block_size=32, **options):
    """`requests` has each one's known and new tokens. The cache is random, also where nothing was written."""
    torch.manual_seed(0)
    starts = torch.tensor([0, *accumulate(new for _, new in requests)], dtype=torch.int32)
    lengths = torch.tensor([known + new for known, new in requests], dtype=torch.int32)
    table = torch.stack([torch.randperm(BLOCKS, dtype=torch.int32) for _ in requests])
    step = CommonAttentionMetadata(
        query_start_loc=starts,
        query_start_loc_cpu=starts,
        seq_lens=lengths,
        num_reqs=len(requests),
        num_actual_tokens=int(starts[-1]),
        max_query_len=max(new for _, new in requests),
        max_seq_len=int(lengths.max()),
        block_table_tensor=table,
        slot_mapping=None,
    )
    window = options.pop("sliding_window", None)
    builder = object.__new__(backend.get_builder_cls())
    vars(builder).update(num_heads=HEADS, num_kv_heads=KV_HEADS, head_dim=size, block_size=block_size, isa="vec")
    vars(builder).update(dtype=torch.float32, kv_cache_dtype="auto", window_size=window or -1)
    vars(builder).update(is_cross_attention=False, is_encoder_only_attention=False)
    metadata = builder.build(0, step)
    slopes = options.pop("alibi_slopes", None)
    attention = backend.get_impl_cls()(HEADS, size, size**-0.5, KV_HEADS, slopes, window, "auto", **options)
    cache = torch.randn(BLOCKS, KV_HEADS, block_size, 2 * size)
    query = torch.randn(step.num_actual_tokens, HEADS + 2 * KV_HEADS, size)[:, :HEADS]  # as a fused projection gives it
    return attention.forward(LAYER, query, None, None, cache, metadata, output=torch.empty(query.shape)), metadata


@pytest.mark.parametrize("seed", range(12))
def test_a_step_of_chunks_and_streams_agrees_with_vllm(seed):
    draw = random.Random(seed)
    requests = [(draw.randrange(500), draw.choice([1, 1, 5, 31, 32, 128, 129, 300])) for _ in range(draw.randrange(5))]
    requests.insert(draw.randrange(len(requests) + 1), draw.choice([(0, 128), (96, 32), (0, 257), (333, 70)]))
    shape = {"size": draw.choice([32, 64, 128]), "block_size": draw.choice([32, 128])}
    ours, metadata = attend(SplitBackend, requests, **shape)
    assert isinstance(metadata, SplitMetadata)
    torch.testing.assert_close(ours, attend(CPUAttentionBackend, requests, **shape)[0])


@pytest.mark.parametrize(
    "option",
    [{"sliding_window": 64}, {"logits_soft_cap": 2.0}, {"alibi_slopes": [0.1] * HEADS}, {"sinks": torch.ones(HEADS)}],
    ids=lambda option: next(iter(option)),
)
def test_a_layer_that_is_not_plain_keeps_vllms_kernel(option):
    requests = [(40, 1), (200, 64)]
    assert torch.equal(attend(SplitBackend, requests, **option)[0], attend(CPUAttentionBackend, requests, **option)[0])
