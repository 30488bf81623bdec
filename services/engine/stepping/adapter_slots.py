"""Which requests may start, given `--max-loras`.

vLLM counts only the adapters of one step, and so misses a running request that is deferred.
"""

from collections.abc import Iterable

from vllm.v1.request import Request

from baton.engine.stepping.plan_inputs import as_prefill
from baton.scheduling.cost import CostModel


class AdapterSlots:
    def __init__(self, slots: int) -> None:
        self._slots = slots
        self._refused: set[Request] = set()
        self._overdue: Request | None = None

    def begin_step(self, waiting: Iterable[Request], cost: CostModel, now: float) -> None:
        """The next free slot is kept for the oldest refused request that is past its target."""
        self._refused.intersection_update(waiting)
        prefills = (as_prefill(request, 0, cost, now) for request in self._refused)
        overdue = (each.item for each in prefills if each.waited_seconds > each.target_seconds)
        self._overdue = min(overdue, key=lambda request: request.baton.queued_at, default=None)

    def admits(self, request: Request, running: Iterable[Request]) -> bool:
        if request.lora_request is None:
            return True
        users = [*running, request]
        # A request that has fetched its KV does not yield: it holds blocks that the overdue one may need.
        if self._overdue and not request.num_computed_tokens:
            users.append(self._overdue)
        if len({each.lora_request.lora_int_id for each in users if each.lora_request}) <= self._slots:
            return True
        self._refused.add(request)
        return False
