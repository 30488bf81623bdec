"""Prefill attention through torch's kernel, for CPUs with AVX2. vLLM's own runs out of registers there."""

import math
from dataclasses import dataclass
from itertools import accumulate
from typing import Any, NamedTuple

import torch
from vllm.v1.attention.backend import AttentionType
from vllm.v1.attention.backends import cpu_attn
from vllm.v1.attention.backends.registry import AttentionBackendEnum, register_backend

from baton.vllm_forms.patching import override

# torch needs a copy of a request's KV. For a smaller chunk or context, that costs more than torch's kernel saves.
_LEAST_CHUNK_TOKENS, _LEAST_CONTEXT_TOKENS = 32, 128
# torch also computes what a mask hides, so a chunk goes in tiles, each of which stops at its own last token.
_TILE_TOKENS = 128


def use_on_avx2() -> None:
    if torch.backends.cpu.get_cpu_capability() == "AVX2":
        register_backend(AttentionBackendEnum.CPU_ATTN, f"{__name__}.{SplitBackend.__name__}")


class _Chunk(NamedTuple):
    rows: slice  # of the step's tokens
    block_table: torch.Tensor
    context_tokens: int  # with those of the chunk


@dataclass(eq=False, repr=False)
class SplitMetadata(cpu_attn.CPUAttentionMetadata):
    """A whole step, and its division into the chunks for torch's kernel and the rest for vLLM's."""

    chunks: tuple[_Chunk, ...] = ()
    mask: Any = None  # of the longest context's last tile. Its lower right corner is the mask of any other tile.
    rest: Any = None
    rest_rows: Any = None


class SplitBuilder(cpu_attn.CPUAttentionMetadataBuilder):
    @override(cpu_attn.CPUAttentionMetadataBuilder)
    def build(self, common_prefix_len: int, common_attn_metadata: Any, fast_build: bool = False) -> Any:
        whole = super().build(common_prefix_len, common_attn_metadata, fast_build)
        suits_torch = self.dtype == torch.float32 and self.isa == "vec" and self.window_size == -1
        if not suits_torch or whole.causal is not True or whole.max_query_len < _LEAST_CHUNK_TOKENS:
            return whole
        starts = whole.query_start_loc.tolist()
        chunks, rest = [], {}
        for request, context_tokens in enumerate(whole.seq_lens.tolist()):
            first, end = starts[request : request + 2]
            if end - first >= _LEAST_CHUNK_TOKENS and context_tokens >= _LEAST_CONTEXT_TOKENS:
                chunks.append(_Chunk(slice(first, end), whole.block_table[request], context_tokens))
            else:
                rest[request] = range(first, end)
        if not chunks:
            return whole
        longest = max(chunk.context_tokens for chunk in chunks)
        mask = torch.full((_TILE_TOKENS, longest), -torch.inf, dtype=torch.float32).triu_(longest - _TILE_TOKENS + 1)
        split = SplitMetadata(**vars(whole), chunks=tuple(chunks), mask=mask)
        if rest:
            split.rest_rows = torch.tensor([row for rows in rest.values() for row in rows], dtype=torch.long)
            split.rest = super().build(common_prefix_len, _only(rest, common_attn_metadata), fast_build)
        return split


def _only(rows_by_request: dict[int, range], step: Any) -> Any:
    requests, lengths = list(rows_by_request), [len(rows) for rows in rows_by_request.values()]
    return step.replace(
        query_start_loc=step.query_start_loc.new_tensor([0, *accumulate(lengths)]),
        seq_lens=step.seq_lens[requests],
        block_table_tensor=step.block_table_tensor[requests],
        num_reqs=len(requests),
        num_actual_tokens=sum(lengths),
        max_query_len=max(lengths),
    )


class SplitAttention(cpu_attn.CPUAttentionBackendImpl):
    @override(cpu_attn.CPUAttentionBackendImpl)
    def forward(
        self, layer: Any, query: Any, key: Any, value: Any, kv_cache: Any, attn_metadata: Any, output: Any, **more: Any
    ) -> Any:
        step = attn_metadata
        if not (isinstance(step, SplitMetadata) and self._is_plain() and kv_cache.dtype == torch.float32):
            return super().forward(layer, query, key, value, kv_cache, step, output, **more)
        if step.rest:
            queries = query[step.rest_rows]
            results = super().forward(
                layer, queries, key, value, kv_cache, step.rest, torch.empty_like(queries), **more
            )
            output[step.rest_rows] = results
        for chunk in step.chunks:
            self._attend(query[chunk.rows], *_keys_and_values(kv_cache, chunk), step.mask, output[chunk.rows])
        return output

    def _is_plain(self) -> bool:
        has_bias = self.alibi_slopes is not None or self.sinks is not None or self.logits_soft_cap
        return self.attn_type == AttentionType.DECODER and self.sliding_window == -1 and not has_bias

    def _attend(self, queries: Any, keys: Any, values: Any, mask: Any, output: Any) -> None:
        end = keys.shape[2] - len(queries)
        for tile, result in zip(queries.split(_TILE_TOKENS), output.split(_TILE_TOKENS), strict=True):
            end += len(tile)
            attended = torch.nn.functional.scaled_dot_product_attention(
                tile.transpose(0, 1)[None],
                keys[:, :, :end],
                values[:, :, :end],
                mask[-len(tile) :, -end:],
                scale=self.scale,
                enable_gqa=True,
            )
            result.copy_(attended[0].transpose(0, 1))


def _keys_and_values(kv_cache: Any, chunk: _Chunk) -> tuple[Any, Any]:
    """Each as (1, heads, tokens, size). In a block, a head has its keys as columns and then its values as rows."""
    _, heads, block_size, both_sizes = kv_cache.shape
    size = both_sizes // 2
    blocks = kv_cache.index_select(0, chunk.block_table[: math.ceil(chunk.context_tokens / block_size)])
    keys = blocks.view(-1, heads, 2, size, block_size)[:, :, 0].permute(1, 0, 3, 2).reshape(1, heads, -1, size)
    values = blocks.view(-1, heads, 2, block_size, size)[:, :, 1].transpose(0, 1).reshape(1, heads, -1, size)
    return keys[:, :, : chunk.context_tokens], values[:, :, : chunk.context_tokens]


class SplitBackend(cpu_attn.CPUAttentionBackend):
    @staticmethod
    @override(cpu_attn.CPUAttentionBackend)
    def get_impl_cls() -> type:
        return SplitAttention

    @staticmethod
    @override(cpu_attn.CPUAttentionBackend)
    def get_builder_cls() -> type:
        return SplitBuilder
