"""Carries out `baton update` in a running `baton up`."""

import asyncio
import contextlib
import logging
import math
import os
from collections.abc import AsyncIterator, Callable, Mapping, Sequence

from baton.cli.download import check_weights
from baton.cli.flags import flags_of
from baton.cli.layout import Layout, describe_to_routers
from baton.cli.models import OF_THE_ROUTER, served_names
from baton.cli.releases import History, Release
from baton.cli.replacement import Replacement, Side, Slot, Tell
from baton.cli.scaling import Scaling
from baton.cli.supervisor import Supervisor
from baton.cli.vllm_flags import check_flags
from baton.common.errors import StartError
from baton.common.settings import WorkerSettings
from baton.common.tasks import in_daemon_thread
from baton.common.updates import UpdateEvent, UpdateRequest

logger = logging.getLogger(__name__)

Report = Callable[[UpdateEvent], None]


class Updating:
    """An update takes effect at the moment when `Releases` saves it. Until then, a failure or a cancel undoes it."""

    def __init__(self, layout: Layout, scaling: Scaling, supervisor: Supervisor) -> None:
        self._layout = layout
        self._workers = layout.workers
        self._releases = layout.releases
        self._scaling = scaling
        self._supervisor = supervisor
        self._canaries: dict[str, Replacement] = {}  # by lineage

    async def apply(self, request: UpdateRequest, report: Report) -> None:
        lineage = self._workers.find(request.name).lineage
        history, change = self._releases.history(lineage), self._canaries.get(lineage)
        _check(request, has_canary=change is not None)
        if change:
            change.tell = _teller(report)
        else:
            change = await self._begin(lineage, _wanted_release(request, history), report)
        if request.canary is not None:
            await self._try_out(change, request.canary, report)
        elif request.action == "undo" and lineage in self._canaries:
            await self._end(change, change.old, report)
        else:
            await self._end(change, change.new, report)

    async def resume_canaries(self) -> None:
        """Starts again those that the last run of `baton up` left."""
        for lineage in list(self._workers.models):
            if release := (history := self._releases.history(lineage)).canary:
                try:
                    change = await self._begin(lineage, release, lambda event: None)
                    await self._try_out(change, history.canary_percent, lambda event: None)
                except StartError as error:
                    logger.error("The canary of %s has ended, as it cannot start again: %s", lineage, error)
                    self._releases.save(lineage, History(history.current, history.previous))

    async def _begin(self, lineage: str, release: Release, report: Report) -> Replacement:
        if not self._workers.of(old := self._workers.models[lineage]):
            raise StartError(f"{lineage} has no workers: give it some with `baton scale`")
        change = Replacement(self._layout, self._scaling, old, release, _teller(report))
        if served_names(change.new.model) != served_names(old):
            raise StartError("an update keeps the model's names, so it cannot change --served-model-name")
        await in_daemon_thread(lambda: self._workers.inspect_again(change.new.model))
        await in_daemon_thread(lambda: check_weights(change.new.model))
        change.share(1, 0)
        return change

    async def _try_out(self, change: Replacement, percent: float, report: Report) -> None:
        history, wanted = self._releases.history(change.lineage), max(1, math.ceil(len(change.slots) * percent / 100))
        async with self._undone_on_failure(change):
            await change.fill(change.new, change.slots[:wanted], keeps_other=True)
            change.share(100 - percent, percent)
            await change.until_shares_apply()
            self._releases.save(change.lineage, History(history.current, history.previous, change.release, percent))
        self._canaries[change.lineage] = change
        _commit(report, f"Version {change.new.version} has {percent:g}% of the conversations")

    async def _end(self, change: Replacement, side: Side, report: Report) -> None:
        async with self._undone_on_failure(change):
            await change.fill(side, change.slots)
            await change.leave_to(side)
            self._settle(change, side)
        _commit(report, f"{served_names(side.model)[0]} is now served from {side.model.name}")
        await change.end_on(side)

    def _settle(self, change: Replacement, side: Side) -> None:
        history = self._releases.history(change.lineage)
        if side is change.new:
            self._releases.save(change.lineage, History(change.release, history.current))
        elif history.canary:
            self._releases.save(change.lineage, History(history.current, history.previous))
        self._canaries.pop(change.lineage, None)
        self._workers.models[change.lineage] = side.model
        describe_to_routers(self._workers.first_model, self._layout.routers)

    @contextlib.asynccontextmanager
    async def _undone_on_failure(self, change: Replacement) -> AsyncIterator[None]:
        before = {side: list(side.workers) for side in (change.old, change.new)}
        try:
            yield
        except BaseException:
            if not self._supervisor.stopping.is_set():
                await self._despite_a_cancel(asyncio.create_task(self._restore(change, before)))
            raise

    async def _despite_a_cancel(self, task: asyncio.Task[None]) -> None:
        """Only the end of `baton up` cuts the task short."""
        try:
            await asyncio.shield(task)
        finally:
            if self._supervisor.stopping.is_set():
                task.cancel()
            await asyncio.wait([task])

    async def _restore(self, change: Replacement, before: Mapping[Side, Sequence[Slot]]) -> None:
        """If the old version's files have gone, so that none of its workers can come back, the new version stays."""
        try:
            for side, slots in before.items():
                await change.fill(side, slots)
        except StartError as error:
            change.tell(f"Not every worker could start again: {error}")
        if change.lineage in self._canaries and change.old.workers and change.new.workers:
            percent = self._releases.history(change.lineage).canary_percent
            change.share(100 - percent, percent)
            return
        side = change.new if change.new.workers and not change.old.workers else change.old
        await change.leave_to(side)
        self._settle(change, side)
        await change.end_on(side)


def _check(request: UpdateRequest, *, has_canary: bool) -> None:
    is_new = bool(request.source or request.flags)
    if request.action != "update" and (is_new or request.canary is not None):
        raise StartError(f"--{request.action} takes no source, flags or share")
    if request.action == "update" and has_canary and (is_new or request.canary is None):
        raise StartError(f"{request.name} has a canary: end that first, with --promote or --undo")
    if request.action == "update" and not (is_new or has_canary):
        raise StartError("give the new version's source or flags")
    if request.action == "promote" and not has_canary:
        raise StartError(f"{request.name} has no canary to promote")
    own_flags = {"--config", *OF_THE_ROUTER, *flags_of(WorkerSettings)}
    if own := own_flags.intersection(flag.partition("=")[0].replace("_", "-") for flag in request.flags):
        raise StartError(f"an update takes only vLLM's flags for the model, and {min(own)} is for `baton up`")
    check_flags(request.flags, ())


def _wanted_release(request: UpdateRequest, history: History) -> Release:
    current, previous = history.current, history.previous
    if request.action == "update":
        return current.successor(request.source, request.flags)
    if previous is None:
        raise StartError(f"{request.name} has no canary and no earlier version")
    if os.path.realpath(previous.source) == os.path.realpath(current.source) and previous.flags == current.flags:
        raise StartError(f"the version before the last update is gone, as both were read from {current.source}")
    return previous


def _teller(report: Report) -> Tell:
    def tell(message: str) -> None:
        logger.info("%s", message)
        report(UpdateEvent("working", message))

    return tell


def _commit(report: Report, message: str) -> None:
    logger.info("%s", message)
    report(UpdateEvent("committed", message))
