"""Learns a worker's cost model from the steps that it runs."""

import math
from collections import defaultdict, deque
from dataclasses import dataclass, replace

import numpy as np
from scipy.optimize import nnls

from baton.scheduling.cost import CostModel

_SAMPLES_PER_SHAPE = 8
_TRANSFER_MEMORY = 0.9
# Until long contexts have been seen, their terms would only fit noise. This pulls them towards zero meanwhile.
_CONTEXT_DOUBT_TOKENS = 100.0
# While all ranks have done equal work, as in calibration, this makes the whole time count as a rank's own.
_PEER_DOUBT = 0.1
_STEP_TERMS = "step", "prefill_token", "prefill_attention", "decode_stream", "decode_context_token", "peer_token"
# The slowdown follows a lasting change within a few steps, and one stalled step moves it only so far.
_SLOWDOWN_WEIGHT = 0.3
_MAX_SLOWDOWN = 3.0
_FIRST_NOISE, _NOISE_WEIGHT = 0.1, 0.02


@dataclass(slots=True)
class StepWork:
    prefill_tokens: int = 0
    prefill_attention: float = 0.0
    streams: int = 0
    context_tokens: int = 0
    peer_tokens: int = 0
    has_adapter: bool = False

    @property
    def tokens(self) -> int:
        return self.prefill_tokens + self.streams

    def add(self, new_tokens: int, known_tokens: int, *, decoding: bool) -> None:
        if decoding:
            self.streams += 1
            self.context_tokens += known_tokens
        else:
            self.prefill_tokens += new_tokens
            self.prefill_attention += new_tokens * (known_tokens + new_tokens / 2)

    def seconds(self, cost: CostModel) -> float:
        prefill = self.prefill_tokens * cost.prefill_token + self.prefill_attention * cost.prefill_attention
        return cost.decode_seconds(self.streams, self.context_tokens) + prefill + self.peer_tokens * cost.peer_token


class _CopyRate:
    """The seconds that it takes to copy one token's KV, averaged over the latest copies."""

    def __init__(self) -> None:
        self._tokens = self._seconds = 0.0

    def add(self, tokens: int, seconds: float) -> float:
        self._tokens = self._tokens * _TRANSFER_MEMORY + tokens
        self._seconds = self._seconds * _TRANSFER_MEMORY + seconds
        return self._seconds / max(self._tokens, 1)


class CostFit:
    """Keeps the latest steps of each shape, so that an hour of decoding does not make it forget prefill."""

    def __init__(self, model: CostModel | None = None, noise: float = _FIRST_NOISE) -> None:
        self.model = model or CostModel()  # of steps without adapters
        self.runs_adapters = False  # whether the next step is expected to
        self._adapter_step = self._adapter_token = 0.0  # what an adapter adds to a step, and to each token in that step
        self.noise = noise  # the root mean square of the share by which steps with prefill miss their predicted time
        self._samples: defaultdict[tuple[int, ...], deque[tuple[StepWork, float]]] = defaultdict(
            lambda: deque(maxlen=_SAMPLES_PER_SHAPE)
        )
        self._slowdown = 1.0
        self._transfers, self._restores = _CopyRate(), _CopyRate()

    @property
    def slowdown(self) -> float:
        return max(1.0, self._slowdown)

    @property
    def at_present(self) -> CostModel:
        """The model, slowed as the last few steps were. A throttled or shared core changes faster than the fit."""
        return self.model_for(adapters=self.runs_adapters).scaled(self.slowdown)

    def model_for(self, *, adapters: bool) -> CostModel:
        if not adapters:
            return self.model
        return replace(
            self.model,
            step=self.model.step + self._adapter_step,
            prefill_token=self.model.prefill_token + self._adapter_token,
            decode_stream=self.model.decode_stream + self._adapter_token,
        )

    @property
    def steps(self) -> list[tuple[StepWork, float]]:
        """The steps that it remembers, each with its seconds."""
        return [sample for samples in self._samples.values() for sample in samples]

    def add_step(self, work: StepWork, seconds: float) -> None:
        if predicted := work.seconds(self.model_for(adapters=work.has_adapter)):
            ratio = min(seconds / predicted, _MAX_SLOWDOWN)
            if work.prefill_tokens:
                error = min(ratio / self.slowdown - 1, 1.0)
                self.noise = math.sqrt(self.noise**2 + _NOISE_WEIGHT * (error**2 - self.noise**2))
            self._slowdown += _SLOWDOWN_WEIGHT * (ratio - self._slowdown)
        depth = (work.prefill_attention + work.context_tokens) / work.tokens
        sizes = work.prefill_tokens, work.streams, int(depth / 256), work.peer_tokens // work.tokens, work.has_adapter
        self._samples[tuple(size.bit_length() for size in sizes)].append((work, seconds))

    def add_transfer(self, tokens: int, least_seconds: float, most_seconds: float) -> None:
        """A busy worker knows a transfer's time only to within a step. The model changes only if it is outside that."""
        seconds = min(max(tokens * self.model.transfer_token, least_seconds), most_seconds)
        self.model = replace(self.model, transfer_token=self._transfers.add(tokens, seconds))

    def add_restore(self, tokens: int, seconds: float) -> None:
        self.model = replace(self.model, restore_token=self._restores.add(tokens, seconds))

    def rest(self) -> None:
        """Lets the slowdown fade while the worker is idle. Otherwise a worker that was slow once would get no work."""
        self._slowdown += _SLOWDOWN_WEIGHT * (1 - self._slowdown)

    def refit(self) -> None:
        """Least squares on relative error, which bounds what one stalled step can do, with no term below zero."""
        table = np.array([(*_units(work), seconds) for work, seconds in self.steps])
        rows = table[:, :-1] / table[:, -1:]
        doubt = np.zeros((3, rows.shape[1]))
        doubt[0, 2], doubt[1, 4] = _CONTEXT_DOUBT_TOKENS * rows[:, 1].max(), _CONTEXT_DOUBT_TOKENS * rows[:, 3].max()
        doubt[2, 5] = _PEER_DOUBT * rows[:, 5].max()
        targets = np.concatenate([np.ones(len(rows)), np.zeros(len(doubt))])
        rows = np.vstack([rows, doubt])
        scale = np.maximum(rows.max(axis=0), 1e-12)
        *fitted, self._adapter_step, self._adapter_token = (nnls(rows / scale, targets)[0] / scale).tolist()
        self.model = replace(self.model, **dict(zip(_STEP_TERMS, fitted, strict=True)))


def _units(work: StepWork) -> tuple[float, ...]:
    """What each of `_STEP_TERMS` is paid for, and then the two terms for adapters."""
    plain = 1, work.prefill_tokens, work.prefill_attention, work.streams, work.context_tokens, work.peer_tokens
    return *plain, work.has_adapter, work.has_adapter * work.tokens
