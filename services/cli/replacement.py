"""Replaces the workers of one version of a model with those of another, while the routers go on serving."""

import asyncio
import contextlib
import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

from baton.cli.layout import Layout
from baton.cli.models import Model
from baton.cli.preflight import check_with_vllm, fetch_once_checked
from baton.cli.probes import probe
from baton.cli.releases import Release
from baton.cli.scaling import Scaling
from baton.cli.worker_spec import WorkerSpec
from baton.common.errors import NoRoom, StartError
from baton.common.tasks import in_daemon_thread
from baton.common.updates import FINISH_SECONDS

_POLL_SECONDS = 0.1
_TEST_SECONDS = 600

Tell = Callable[[str], None]
Slot = WorkerSpec  # one of the model's workers before the change. Each version has at most one worker for it


@dataclass(eq=False)
class Side:
    """One of the two versions."""

    model: Model
    workers: dict[Slot, WorkerSpec] = field(default_factory=dict)  # those that have started, and passed the test
    version: str = ""

    @property
    def rollout(self) -> str:
        return self.model.rollout or ""


class Replacement:
    """Its steps may be cancelled at any time. Each leaves `old` and `new` with the workers that then run."""

    def __init__(self, layout: Layout, scaling: Scaling, old: Model, release: Release, tell: Tell) -> None:
        # Any worker can prefill, so a version that has only some workers is best off with those that decode.
        self.slots = sorted(layout.workers.of(old), key=lambda worker: worker.role != "generation")
        self.old, self.new = (
            Side(old, {slot: slot for slot in self.slots}),
            Side(layout.releases.model(old.lineage, release)),
        )
        self.release = release  # the new version's
        self.lineage = old.lineage
        self.tell = tell
        self._layout = layout
        self._workers = layout.workers
        self._scaling = scaling

    async def fill(self, side: Side, slots: Sequence[Slot], *, keeps_other: bool = False) -> None:
        """Gives the side a worker for each slot. The other side gives up workers only where room is short."""
        other = self._other(side)
        while slot := next((each for each in slots if each not in side.workers), None):
            try:
                worker, displaced = self._workers.plan_successor(side.model, slot), None
            except NoRoom as shortage:
                if keeps_other and len(other.workers) == 1:
                    if side.workers:
                        return
                    raise StartError(f"a canary needs room for a second worker: {shortage}") from None
                if doubled := next((each for each in other.workers if each in side.workers), None):
                    await self._give_up(other, doubled)
                    continue
                displaced = other.workers.get(slot)
                worker = self._workers.plan_successor(side.model, displaced or slot, takes_its_place=True)
            if not worker.checkpoint.is_downloaded:
                self.tell(f"Downloading {side.model.name}")
            try:
                await in_daemon_thread(functools.partial(fetch_once_checked, self._layout, [worker]))
                if displaced and not side.workers:  # so that most mistakes show while the other side is whole
                    await check_with_vllm(self._layout, [worker])
                if displaced:
                    await self._give_up(other, slot)
            except BaseException:
                self._workers.remove([worker])
                raise
            await self._start(side, slot, worker)
            if len(other.workers) < len(self.slots):
                self.share(len(self.old.workers), len(self.new.workers))

    def share(self, old: float, new: float) -> None:
        self._workers.set_shares(self.lineage, {self.old.rollout: old, self.new.rollout: new})

    async def until_shares_apply(self) -> None:
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(_TEST_SECONDS):
                await self._active(self.new)

    async def leave_to(self, side: Side) -> None:
        """Gives the side every new request, which waits if it has no worker. Returns when the other side is idle."""
        shares = {side: len(side.workers), (other := self._other(side)): 0}
        self.share(shares[self.old], shares[self.new])
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(FINISH_SECONDS):
                if active := await self._active(other):
                    self.tell(f"Waiting for {active} running request{'s' * (active > 1)} to finish")
                while await self._active(other):  # noqa: ASYNC110
                    await asyncio.sleep(_POLL_SECONDS)

    async def end_on(self, side: Side) -> None:
        try:
            await self._stop(self._other(side), list(self._other(side).workers))
        finally:
            self._workers.set_shares(self.lineage, None)

    def _other(self, side: Side) -> Side:
        return self.new if side is self.old else self.old

    async def _give_up(self, side: Side, slot: Slot) -> None:
        """The worker's streams move to the others of its version. The last one must finish them."""
        self.tell(f"There is no room for another worker, so {side.workers[slot].name} makes way")
        if len(side.workers) == 1:
            await self.leave_to(self._other(side))
        else:
            self.share(*(len(each.workers) - (each is side) for each in (self.old, self.new)))
        await self._stop(side, [slot])

    async def _stop(self, side: Side, slots: Sequence[Slot]) -> None:
        await _to_its_end(asyncio.create_task(self._scaling.remove([side.workers.pop(slot) for slot in slots])))

    async def _start(self, side: Side, slot: Slot, worker: WorkerSpec) -> None:
        self.tell(f"Starting {worker.name} on {side.model.name}")
        try:
            self._scaling.start([worker])
            await self._scaling.until_ready([worker])
            await self._until_tested(side, sum(each.size for each in (worker, *side.workers.values())))
        except BaseException:
            await _to_its_end(asyncio.create_task(self._scaling.remove([worker])))
            raise
        if not side.workers:
            self.tell(f"Version {side.version} has answered a test request")
        side.workers[slot] = worker

    async def _until_tested(self, side: Side, wanted: int) -> None:
        """A router counts a worker as available once its version has answered that router's test request."""
        try:
            async with asyncio.timeout(_TEST_SECONDS):
                for socket in self._layout.probe_sockets:
                    while True:
                        versions = await self._versions(socket, side)
                        if sum(each["workers"] for each in versions) >= wanted:
                            side.version = max(versions, key=lambda each: each["workers"])["version"]
                            break
                        if problem := next(filter(None, (each["problem"] for each in versions)), None):
                            raise StartError(f"the routers refuse {side.model.name}: its {problem}")
                        await asyncio.sleep(_POLL_SECONDS)
        except TimeoutError:
            raise StartError(f"{side.model.name} did not answer a test request in {_TEST_SECONDS} s") from None

    async def _active(self, side: Side) -> int:
        routers = [await self._versions(socket, side) for socket in self._layout.probe_sockets]
        return sum(version["active"] for versions in routers for version in versions)

    async def _versions(self, socket: str, side: Side) -> list[dict[str, Any]]:
        """The side's versions in one router, once that has read the latest shares. A router that is down has none."""
        state = await probe(socket)
        while "traffic" in state and state["traffic"]["shares"] != self._workers.shares:
            await asyncio.sleep(_POLL_SECONDS)
            state = await probe(socket)
        wanted = self.lineage, side.rollout
        return [each for each in state.get("versions", ()) if (each["lineage"], each["rollout"]) == wanted]


async def _to_its_end(task: asyncio.Task[None]) -> None:
    """A cancel takes effect only when the task has ended."""
    try:
        await asyncio.shield(task)
    finally:
        await asyncio.wait([task])
