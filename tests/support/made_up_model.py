"""Takes the place of vLLM's model workers. Its KV is a digest of each prefix, so a wrong block is always noticed."""

import pickle
import time
import zlib
from concurrent.futures import Future
from dataclasses import dataclass, field
from typing import ClassVar

import numpy as np
import torch
from vllm.distributed.kv_transfer.kv_connector.v1.multi_connector import MultiKVConnectorWorkerMetadata
from vllm.distributed.kv_transfer.kv_connector.v1.offloading.common import OffloadingWorkerMetadata
from vllm.v1.kv_cache_interface import FullAttentionSpec, MambaSpec, SlidingWindowSpec
from vllm.v1.outputs import DraftTokenIds, KVConnectorOutput, LogprobsLists, ModelRunnerOutput

from baton.engine.jobs.choices import EARLIER_TOKENS
from baton.engine.kv.read_clock import ReadClock
from baton.engine.model.loaded_weights import LoadedWeights

BLOCK, WINDOW = 32, 70
_HEADS = {"block_size": BLOCK, "num_kv_heads": 1, "head_size": 32, "dtype": torch.float32}
FULL = FullAttentionSpec(**_HEADS)
SLIDING = SlidingWindowSpec(**_HEADS, sliding_window=WINDOW)
STATE = MambaSpec(
    block_size=BLOCK,
    shapes=((8,),),
    dtypes=(torch.float32,),
    page_size_padded=FULL.page_size_bytes,
    mamba_cache_mode="align",
)


def digests(tokens: list[int]) -> list[int]:
    found = [0]
    for token in tokens:
        found.append(zlib.crc32(token.to_bytes(4), found[-1]))
    return found[1:]


def continuation(tokens: list[int], count: int, choice: int = 0) -> list[int]:
    tokens = list(tokens)
    for _ in range(count):
        tokens.append(1 + (digests(tokens)[-1] + choice) % 250)
    return tokens[-count:]


@dataclass
class _Sequence:
    tokens: list[int]
    blocks: list[list[int]]
    choice: int


@dataclass
class _Read:
    request: object
    polls_left: int


@dataclass
class MadeUpModel:
    """The part of vLLM's `Executor` that its engine core calls, and the workers' half of the NIXL connector."""

    by_engine: ClassVar[dict[str, "MadeUpModel"]] = {}
    config: object
    layers: list
    weights: str = "made up"
    read_polls: int = 0
    steps: list[dict[str, int]] = field(default_factory=list)  # each request's tokens, in the steps that had any
    drafts_checked: int = 0
    adapters: set[int] = field(default_factory=set)
    ram: object = None  # the RAM tier's rows, if there are tiers

    def __post_init__(self):
        self.by_engine[self.config.kv_transfer_config.engine_id] = self
        self._memory: dict[int, dict[int, int]] = {}
        self._sequences: dict[str, _Sequence] = {}
        self._reads: dict[str, _Read] = {}
        self._clock = ReadClock()
        self._sampled: list[str] = []

    def __getattr__(self, name):
        """Whatever else the core asks while it starts has no answer."""
        return lambda *args, **kwargs: None

    def get_kv_cache_specs(self):
        return [{f"model.layers.{index}.attn": spec for index, spec in enumerate(self.layers)}]

    def get_supported_kv_cache_layouts(self):
        return [["LBHNC"]]

    def determine_available_memory(self):
        return [1 << 30]

    def initialize_from_config(self, configs):
        self._specs = [group.kv_cache_spec for group in configs[0].kv_cache_groups]

    def collective_rpc(self, method, *args, **kwargs):
        return [LoadedWeights([self.weights], [self.weights]) if method == "loaded_weights" else "made up"]

    def register_failure_callback(self, callback):
        self.lose_a_rank = callback

    def add_lora(self, request):
        self.adapters.add(request.lora_int_id)

    def remove_lora(self, engine_id):
        self.adapters.discard(engine_id)

    def execute_model(self, step, non_block=False):
        self._take_in(step)
        names = list(step.num_scheduled_tokens)
        sampled = [self._compute(step, name) for name in names]
        self._sampled = [name for name, tokens in zip(names, sampled, strict=True) if tokens]
        if names:
            self.steps.append(dict(step.num_scheduled_tokens))
        rows = {name: row for row, name in enumerate(names)}
        firsts = np.array([tokens[:1] or [0] for tokens in sampled])
        logprobs = LogprobsLists(firsts, np.zeros(firsts.shape), np.ones(len(firsts))) if names else None
        self._output = Future()
        self._output.set_result(
            ModelRunnerOutput(
                names, rows, sampled, logprobs, kv_connector_output=self._move_kv(step.kv_connector_metadata)
            )
        )
        return self._output

    def sample_tokens(self, grammar_output, non_block=False):
        return self._output

    def take_draft_token_ids(self):
        """Two right tokens and a wrong one."""
        sequences = [self._sequences[name] for name in self._sampled]
        return DraftTokenIds(self._sampled, [[*continuation(each.tokens, 2, each.choice), 0] for each in sequences])

    def _take_in(self, step):
        for name in step.finished_req_ids:
            self._sequences.pop(name, None)
        self._starts = {}
        for new in step.scheduled_new_reqs:
            tokens = new.prompt_token_ids + new.sampling_params.extra_args[EARLIER_TOKENS]
            choice = int(new.req_id.rpartition("/")[2])
            self._sequences[new.req_id] = _Sequence(tokens, list(map(list, new.block_ids)), choice)
            self._starts[new.req_id] = new.num_computed_tokens
        known = step.scheduled_cached_reqs
        for name, blocks, start in zip(known.req_ids, known.new_block_ids, known.num_computed_tokens, strict=True):
            sequence, self._starts[name] = self._sequences[name], start
            if name in known.resumed_req_ids:
                sequence.blocks = [[] for _ in self._specs]
                sequence.tokens = list(known.all_token_ids.get(name, sequence.tokens))
            for group, more in zip(sequence.blocks, blocks or (), strict=False):
                group += more
        for source, target in step.kv_cache_block_copies or ():
            self._memory[target] = dict(self._memory[source])

    def _compute(self, step, name):
        sequence, start = self._sequences[name], self._starts[name]
        drafts = step.scheduled_spec_decode_tokens.get(name, [])
        end, sampled = start + step.num_scheduled_tokens[name] - len(drafts), []
        self.drafts_checked += len(drafts)
        if end == len(sequence.tokens):
            for token, draft in zip(continuation(sequence.tokens, len(drafts) + 1, sequence.choice), [*drafts, 0]):  # noqa: B905
                sampled.append(token)
                if token != draft:
                    break
            sequence.tokens = sequence.tokens + sampled
            end += len(sampled) - 1
        kv = digests(sequence.tokens[:end])
        for spec, blocks in zip(self._specs, sequence.blocks, strict=True):
            is_state = isinstance(spec, MambaSpec)
            needed = 1 if is_state else WINDOW - 1 if isinstance(spec, SlidingWindowSpec) else start
            for position in range(max(0, start - needed), start):
                found = self._memory.get(blocks[position // BLOCK], {}).get(0 if is_state else position % BLOCK)
                assert found == kv[position], f"{name} reads wrong KV of {type(spec).__name__} at {position}"
            for position in range(end - 1 if is_state else start, end):
                self._memory.setdefault(blocks[position // BLOCK], {})[0 if is_state else position % BLOCK] = kv[
                    position
                ]
        return sampled

    def _move_kv(self, metadata):
        if self.ram is None:
            return self._transfer(metadata)
        nixl, tiers = metadata.metadata
        output, copied = self._transfer(nixl), OffloadingWorkerMetadata()
        for job_id, job in tiers.store_jobs.items():
            for block, row in zip(job.src_spec.block_ids, job.dst_spec.block_ids, strict=True):
                content = pickle.dumps(self._memory[block])
                self.ram[row, : len(content)] = list(content)
            copied.mark_completed(job_id)
        for job_id, job in tiers.load_jobs.items():
            for row, block in zip(job.src_spec.block_ids, job.dst_spec.block_ids, strict=True):
                self._memory[block] = pickle.loads(self.ram[row].tobytes())
            copied.mark_completed(job_id)
            copied.transfer_stats.load.record(1, 0.001)
            output.finished_recving.add(job.req_id)
        output.kv_connector_worker_meta = MultiKVConnectorWorkerMetadata((output.kv_connector_worker_meta, copied))
        return output

    def _transfer(self, metadata):
        reads = {
            name: _Read(each, self.read_polls) for name, each in metadata.reqs_to_recv.items() if each.awaiting_kvs
        }
        self._clock.posted(reads, time.monotonic())
        self._reads |= reads
        ended = {name for name, read in self._reads.items() if read.polls_left <= 0}
        for read in self._reads.values():
            read.polls_left -= 1
        for name in ended:
            request = self._reads.pop(name).request
            holder = self.by_engine[request.remote.engine_id]
            for ours, theirs in zip(request.local_block_ids, request.remote.block_ids, strict=True):
                for target, source in zip(reversed(ours), reversed(theirs), strict=False):  # as NIXL aligns them
                    self._memory[target] = dict(holder._memory.get(source, {}))
        self._clock.polled(ended, set())
        return KVConnectorOutput(finished_recving=ended, kv_connector_worker_meta=self._clock.take())
