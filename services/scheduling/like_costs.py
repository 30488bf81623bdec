"""Gives equally fast workers one cost model, since their fits differ by chance and would divide a burst unevenly."""

from dataclasses import replace

from baton.scheduling.cost import CostModel
from baton.scheduling.deadlines import safety_factor
from baton.scheduling.views import WorkerView


class LikeCosts:
    """For one placement. Workers are alike if their times for its prompt and its tokens differ only by noise."""

    def __init__(self, prompt_tokens: int) -> None:
        self._prompt_tokens = prompt_tokens
        self._kinds: list[CostModel] = []
        self._by_slot: dict[int, CostModel] = {}

    def of(self, worker: WorkerView) -> CostModel:
        if worker.slot not in self._by_slot:
            self._by_slot[worker.slot] = self._choose(worker.cost, safety_factor(worker.noise))
        return self._by_slot[worker.slot]

    def _choose(self, own: CostModel, most_ratio: float) -> CostModel:
        for kind in self._kinds:
            pairs = zip(self._seconds(own), self._seconds(kind), strict=True)
            if all(max(pair) <= most_ratio * min(pair) for pair in pairs):
                return replace(kind, transfer_token=own.transfer_token, restore_token=own.restore_token)
        self._kinds.append(own)
        return own

    def _seconds(self, cost: CostModel) -> tuple[float, float]:
        return cost.prefill_seconds(self._prompt_tokens), cost.decode_seconds(1, self._prompt_tokens)
