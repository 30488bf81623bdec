"""An engine without a model, for fast tests and overhead benchmarks.

Each token depends on the whole log before it, and on the KV that it was decoded from. So a lost, repeated or
reordered token, or another prompt's handle, changes all later text.
"""

import asyncio
import itertools
import struct
import time
import uuid
import zlib
from array import array
from collections.abc import Container, Sequence
from dataclasses import dataclass, field

import numpy as np

from baton.common.token_log import LOG_VERSION, PROTOCOL_VERSION
from baton.scheduling.cost import CostModel
from baton.v1 import types_pb2 as pb
from baton.v1.context_pb2 import PinRequest
from baton.v1.engine_pb2 import EngineCommand, EngineEvent, Submit

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
FINGERPRINT = pb.Fingerprint(
    protocol_version=PROTOCOL_VERSION, engine_version="0.32.0", model=MODEL, max_model_len=131072, block_size=16
)
# A prompt that starts with one of these ends at its first token, or kills the engine that runs it.
ENDS_AT_ONCE, POISON = 101, 102
_HEARTBEAT_SECONDS = 0.25
BLOCK = FINGERPRINT.block_size
_CACHE_BLOCKS = 1024


def _absorb(state: int, tokens: Sequence[int]) -> int:
    return zlib.crc32(array("I", tokens), state)


def _draw(state: int, choice: int) -> int:
    return 1000 + (state + choice) % 8000


def block_hashes(tokens: Sequence[int]) -> list[int]:
    """Those in its cache events. Each is also the KV of the prefix that it ends."""
    blocks = (tokens[start : start + BLOCK] for start in range(0, len(tokens) - BLOCK + 1, BLOCK))
    return list(itertools.accumulate(blocks, _absorb, initial=0))[1:]


def _leading(log: pb.TokenLog) -> list[int]:
    return [*log.prompt_token_ids, *log.choices[0].output_token_ids]


def expected_tokens(prompt: Sequence[int], count: int, choice: int = 0) -> list[int]:
    """What an undisturbed run gives."""
    state, tokens = _absorb(0, prompt), []
    for _ in range(1 if prompt[0] == ENDS_AT_ONCE else count):
        tokens.append(_draw(state, choice))
        state = _absorb(state, tokens[-1:])
    return tokens


def expected_pooled(prompt: Sequence[int]) -> list[float]:
    return [float(len(prompt)), float(_draw(_absorb(0, prompt), 0))]


def _write_logprobs(tokens: Sequence[int], others: int, into: pb.Logprobs) -> None:
    ids = np.add.outer(np.array(tokens, np.int32), np.arange(others + 1, dtype=np.int32))
    columns = ids, (ids / -9001).astype(np.float32), np.ones(len(tokens), np.int32)
    for column, values in zip((into.token_ids, into.logprobs, into.ranks), columns, strict=True):
        column.dtype, column.data = values.dtype.name, values.tobytes()
        column.shape.extend(values.shape)


@dataclass
class Script:
    """A test may change these while the engine runs."""

    step_seconds: float = 0.002
    stream_seconds: float = 0.0  # what each choice adds to a step
    max_streams: int = 10_000
    kv_total_tokens: int = 1 << 30
    fingerprint: pb.Fingerprint = field(default_factory=lambda: FINGERPRINT)
    frozen: bool = False
    transfers_fail: bool = False
    transfers_wait: bool = False
    ignored_prompts: tuple[int, ...] = ()  # a job whose prompt starts with one of these is never run
    compiling: bool = False
    preempted: int = 0
    refuses: bool = False
    log_version: int = LOG_VERSION
    can_pin: bool = True
    prefill_token: float = 1e-5  # what it claims; no prefill takes more than a step
    kv_used_tokens: int = 0
    has_disk: set[int] | None = None  # the blocks in a tier, which engines may share
    flags: tuple[str, ...] = ()
    pooling_tasks: tuple[str, ...] = ()
    prefill_tokens_per_step: int = 0  # if given, prompts take turns at these, the shortest first


@dataclass(slots=True)
class _Job:
    submit: Submit
    valid_until: float
    choices: dict[int, list[int]]  # the state and the length of each open one
    has_started: bool = False
    prefilled: int = 0
    leading: list[int] = field(default_factory=list)  # the tokens of the first choice


class ScriptedEngine:
    def __init__(self, script: Script | None = None) -> None:
        self.script = script or Script()
        self.jobs: dict[str, _Job] = {}
        self.held: set[str] = set()
        self.submitted = self.computed_tokens = 0
        self._cache: dict[int, None] = {}
        self._on_disk: set[int] = set()
        self._event = EngineEvent()
        self._commands: list[EngineCommand] = []
        self._has_commands = asyncio.Event()
        self._is_dead = False

    async def start(self) -> None:
        """It may start again after `stop`, as when its worker wakes."""
        self._is_dead, self._commands, self._cache, self._event = False, [], {}, EngineEvent()
        script, info = self.script, self._event.info
        info.incarnation, info.kv_bytes_per_token = uuid.uuid4().hex, 1024
        info.kv_total_tokens, info.max_streams = script.kv_total_tokens, script.max_streams
        info.log_version, info.can_pin = script.log_version, script.can_pin
        info.max_lora_rank = 16
        info.flags.extend(script.flags)
        info.pooling_tasks.extend(script.pooling_tasks)
        info.fingerprint.CopyFrom(script.fingerprint)
        self._event.cost.CopyFrom(CostModel(script.step_seconds, script.prefill_token, 0, 1e-6).to_proto())
        self._has_commands.set()

    def send(self, command: EngineCommand) -> None:
        self._commands.append(command)
        self._has_commands.set()

    def has_compiled(self) -> bool:
        return self.script.compiling

    async def stop(self) -> None:
        self.crash()

    def crash(self) -> None:
        self._is_dead = True
        self.jobs.clear()
        self.held.clear()
        self._has_commands.set()

    async def receive(self) -> EngineEvent | None:
        if self.jobs:
            streams = self.script.stream_seconds and sum(len(job.choices) for job in self.jobs.values())
            await asyncio.sleep(self.script.step_seconds + streams * self.script.stream_seconds)
        else:
            timer = asyncio.get_running_loop().call_later(_HEARTBEAT_SECONDS, self._has_commands.set)
            await self._has_commands.wait()
            timer.cancel()
        while self.script.frozen and not self._is_dead:  # noqa: ASYNC110
            await asyncio.sleep(0.05)
        self._has_commands.clear()
        commands, self._commands = self._commands, []
        for command in () if self._is_dead else commands:
            self._obey(command)
        unready = self._prefill() if self.script.prefill_tokens_per_step else ()
        for job_id, job in list(self.jobs.items()):
            if job_id not in unready:
                self._step(job_id, job)
        if self._is_dead:
            return None
        event, self._event = self._event, EngineEvent()
        event.stats.running, event.stats.gap_target_seconds = len(self.jobs), 8 * self.script.step_seconds
        event.stats.kv_used_tokens = self.script.kv_used_tokens or len(self.jobs) + len(self.held)
        if (disk := self.script.has_disk) is not None and len(disk) != len(self._on_disk):
            event.tier_events.CopyFrom(pb.CacheEvents(stored=disk - self._on_disk, removed=self._on_disk - disk))
            self._on_disk = set(disk)
        event.stats.preempted = self.script.preempted
        return event

    def _obey(self, command: EngineCommand) -> None:
        match command.WhichOneof("command"):
            case "submit":
                self.submitted += 1
                self.jobs[command.submit.job.job_id] = _Job(command.submit, command.submit.lease.valid_until, {})
                for choice in command.submit.job.log.choices:
                    self.jobs[command.submit.job.job_id].choices[choice.index] = []
            case "stop":
                job = self.jobs.get(command.stop.job_id)
                if job and command.stop.HasField("choice"):
                    job.choices.pop(command.stop.choice, None)
                if not (job and job.choices and command.stop.HasField("choice")):
                    self.jobs.pop(command.stop.job_id, None)
                    self._release(command.stop.job_id)
            case "release":
                self._release(command.release)
            case "renew" if command.renew.job_id in self.jobs:
                self.jobs[command.renew.job_id].valid_until = command.renew.valid_until
            case "call":
                value = self._pin(command.call.pin) if command.call.HasField("pin") else b""
                self._event.results.add(call_id=command.call.call_id, value=value)

    def _prefill(self) -> set[str]:
        """Returns the jobs that have more to do."""
        left = {name: len(job.submit.job.log.prompt_token_ids) - job.prefilled for name, job in self.jobs.items()}
        budget = self.script.prefill_tokens_per_step
        for name in sorted(filter(left.get, left), key=left.get):
            tokens = min(budget, left[name])
            budget, left[name] = budget - tokens, left[name] - tokens
            self.jobs[name].prefilled += tokens
            self._event.prefilled[name] = self.jobs[name].prefilled
        return set(filter(left.get, left))

    def _pin(self, request: PinRequest) -> bytes:
        tokens, running = _leading(request.job.log)[:-1], self.jobs.get(request.running_job_id)
        if running and running.has_started and running.leading[: len(tokens)] == tokens:
            count = len(tokens)
        elif not (count := self._known_tokens(tokens, self._cache)):
            return b""
        self.held.add(request.job.job_id)
        self._event.held[request.job.job_id] = b""
        opaque = struct.pack("II", _absorb(0, tokens[:count]), count)
        return pb.KvHandle(opaque=opaque, token_count=count).SerializeToString()

    def evict(self) -> None:
        self._event.cache_events.removed.extend(self._cache)
        self._cache.clear()

    def _known_tokens(self, tokens: Sequence[int], blocks: Container[int]) -> int:
        return BLOCK * len(list(itertools.takewhile(blocks.__contains__, block_hashes(tokens))))

    def _keep(self, tokens: Sequence[int]) -> None:
        if self.script.can_pin:
            fresh = [block for block in block_hashes(tokens) if block not in self._cache]
            self._cache |= dict.fromkeys(fresh)
            self._event.cache_events.stored.extend(fresh)
            if self.script.has_disk is not None:
                self.script.has_disk.update(fresh)
        if len(self._cache) > _CACHE_BLOCKS:
            self._cache.clear()
            self._event.cache_events.CopyFrom(pb.CacheEvents(cleared=True))

    def _usage(self, tokens: Sequence[int], pinned: int) -> pb.Usage:
        local = self._known_tokens(tokens[:-1], self._cache)
        stored = 0 if pinned else self._known_tokens(tokens[:-1], self.script.has_disk or ())
        pulled, restored = max(0, pinned - local), max(0, stored - local)
        cached = local + pulled + restored
        self.computed_tokens += len(tokens) - cached
        return pb.Usage(
            cached_tokens=cached, pulled_tokens=pulled, restored_tokens=restored, computed_tokens=len(tokens) - cached
        )

    def _release(self, job_id: str) -> None:
        if job_id in self.held:
            self.held.remove(job_id)
            self._event.freed.append(job_id)

    def _fail(self, job_id: str, code: pb.FailureCode.ValueType) -> None:
        del self.jobs[job_id]
        self._event.outputs.add(job_id=job_id, failure=pb.Failure(code=code, message=pb.FailureCode.Name(code)))

    def _begin(self, job_id: str, job: _Job) -> pb.Usage | None:
        log, handle = job.submit.job.log, job.submit.handle
        if log.prompt_token_ids[0] == POISON:
            return self.crash()
        if self.script.refuses:
            return self._fail(job_id, pb.FAILURE_CODE_REFUSED)
        if handle and time.monotonic() > job.valid_until:
            return self._fail(job_id, pb.FAILURE_CODE_BAD_HANDLE)
        if handle and self.script.transfers_fail:
            return self._fail(job_id, pb.FAILURE_CODE_TRANSFER_FAILED)
        if handle and self.script.transfers_wait:
            return None
        job.leading = _leading(log)
        state, pinned = struct.unpack("II", handle) if len(handle) == 8 else (0, 0)
        is_hand_off = bool(handle) and not pinned
        if is_hand_off:
            prompt_state = int.from_bytes(handle)
        elif pinned <= len(log.prompt_token_ids):
            prompt_state = _absorb(state, log.prompt_token_ids[pinned:])
        else:  # only the first choice's KV has come along
            prompt_state = _absorb(0, log.prompt_token_ids)
        for choice in log.choices:
            if choice.index in job.choices:
                job.choices[choice.index] += (
                    _absorb(prompt_state, choice.output_token_ids),
                    len(choice.output_token_ids),
                )
        if pinned and job.choices.get(log.choices[0].index):
            job.choices[log.choices[0].index][0] = _absorb(state, job.leading[pinned:])
        if job.submit.hold:
            self.held.add(job_id)
            self._event.held[job_id] = prompt_state.to_bytes(4)
        job.has_started = True
        known = job.leading[: max(len(log.prompt_token_ids), len(job.leading) - 1)]
        usage = pb.Usage(transferred_tokens=len(known)) if is_hand_off else self._usage(known, pinned)
        self._keep(known)
        return usage

    def _step(self, job_id: str, job: _Job) -> None:
        if job.submit.job.log.prompt_token_ids[0] in self.script.ignored_prompts:
            return
        usage = None if job.has_started or self._is_dead else self._begin(job_id, job)
        if not job.has_started or self._is_dead:
            return
        log = job.submit.job.log
        if log.params.HasField("pooling"):
            values = np.array(expected_pooled(log.prompt_token_ids), np.float32)
            pooled = {"dtype": "float32", "shape": values.shape, "data": values.tobytes()}
            self._event.outputs.add(job_id=job_id, pooled=pooled, finish_reason="stop", usage=usage, timings={})
            del self.jobs[job_id]
            return
        rules = log.params.sampling
        for index, (state, length) in list(job.choices.items()):
            token = _draw(state, index)
            job.choices[index] = [_absorb(state, [token]), length + 1]
            if index == log.choices[0].index:
                job.leading.append(token)
            output, usage = self._event.outputs.add(job_id=job_id, choice=index, token_ids=[token], usage=usage), None
            if rules.HasField("logprobs"):
                _write_logprobs([token], rules.logprobs, output.output_logprobs)
            if not (length or index) and rules.HasField("prompt_logprobs"):
                _write_logprobs(log.prompt_token_ids[1:], rules.prompt_logprobs, output.input_logprobs)
            if log.prompt_token_ids[0] == ENDS_AT_ONCE or length + 1 == log.max_tokens:
                output.finish_reason = "length" if length + 1 == log.max_tokens else "stop"
            if output.finish_reason or job.submit.hold:
                output.timings.SetInParent()
                del job.choices[index]
        if not job.choices:
            self._keep(self.jobs.pop(job_id).leading[:-1])
