"""Turns a request's `lora` list, or the default scales, into one adapter for the engines."""

import contextlib
import hashlib
from collections.abc import Mapping
from typing import Annotated, Any, NamedTuple

import grpc
import msgspec

from baton.common.errors import RequestError
from baton.router.fleet.membership import Fleet
from baton.router.pool.adapters import Adapters, engine_id
from baton.v1.types_pb2 import Adapter, AdapterPart
from baton.v1.worker_pb2 import DescribeAdapterRequest

_MOST_SCALE = 100  # far larger ones overflow half precision, and the NaNs would reach an engine's sampler
_MOST_ENTRIES = 1024
_DESCRIBE_SECONDS = 2


class _Entry(msgspec.Struct):
    name: str | None = None
    id: int | None = None
    scale: Annotated[float, msgspec.Meta(ge=-_MOST_SCALE, le=_MOST_SCALE)] = 1.0


_Entries = Annotated[list[_Entry], msgspec.Meta(max_length=_MOST_ENTRIES)]


class Selection(NamedTuple):
    scales: Mapping[str, float]
    mix: Adapter | None = None  # None too for an adapter that `model` names


NO_ADAPTERS = Selection({})


class Mixes:
    def __init__(self, adapters: Adapters, fleet: Fleet) -> None:
        self._adapters = adapters
        self._fleet = fleet
        self._ranks: dict[str, int] = {}  # by the name in the engines

    async def select(self, model: Any, entries: Any) -> Selection:
        """Chooses a request's adapters from its fields `model` and `lora`."""
        if isinstance(model, str) and model in self._adapters.loaded:
            if entries is not None:
                raise RequestError(
                    400, "with `lora`, `model` must name the base model and not an adapter", param="lora"
                )
            return Selection({model: 1.0})
        scales = self._adapters.default_scales if entries is None else self.read(entries)
        return Selection(scales, await self.mix(scales)) if scales else NO_ADAPTERS

    def read(self, entries: Any) -> dict[str, float]:
        """Checks a `lora` list, and returns its scales by name, without those that are zero."""
        try:
            parsed: list[_Entry] = msgspec.convert(entries, _Entries)
        except msgspec.ValidationError as error:
            raise RequestError(400, f"lora takes a list of names or ids with scales: {error}", param="lora") from None
        if parsed:
            self._adapters.require_lora()
        names = {number: name for name, number in self._adapters.ids.items()}
        scales: dict[str, float] = {}
        for entry in parsed:
            name = entry.name if entry.id is None else names.get(entry.id)
            if entry.name is None and entry.id is None:
                raise RequestError(400, "each entry of lora needs a name or an id", param="lora")
            if name not in self._adapters.loaded or name is None:
                unknown = f"is named {(entry.name or '')[:256]!r}" if entry.id is None else f"has the id {entry.id}"
                raise RequestError(400, f"no adapter {unknown}; GET /lora-adapters lists them", param="lora")
            if entry.name not in (None, name):
                raise RequestError(400, f"the adapter with the id {entry.id} is named {name!r}", param="lora")
            if name in scales:
                raise RequestError(400, f"the adapter {name!r} is repeated in lora", param="lora")
            scales[name] = entry.scale
        return {name: scale for name, scale in scales.items() if scale}

    async def mix(self, scales: Mapping[str, float]) -> Adapter | None:
        """Builds one adapter from several. Block hashes include its name, a digest of the parts and scales."""
        parts = [AdapterPart(adapter=self._adapters.loaded[name], scale=scales[name]) for name in sorted(scales)]
        if not parts:
            return None
        if len(parts) > 1:
            await self._check_ranks([part.adapter for part in parts])
        elif parts[0].scale == 1:
            return parts[0].adapter
        name = "mix-" + hashlib.sha256(Adapter(parts=parts).SerializeToString(deterministic=True)).hexdigest()
        return Adapter(engine_name=name, engine_id=engine_id(name), path=name, parts=parts)

    async def _check_ranks(self, adapters: list[Adapter]) -> None:
        """Checks the ranks early, so that a stream gets a 400 too. With no worker to ask, the engine checks later."""
        worker = next(iter((*self._fleet.usable.values(), *self._fleet.resting)), None)
        if worker is None:
            return
        most, ranks = worker.report.info.max_lora_rank, self._ranks
        for adapter in (each for each in adapters if each.engine_name not in ranks):
            with contextlib.suppress(grpc.aio.AioRpcError):
                request = DescribeAdapterRequest(adapter=adapter)
                reply = await worker.control.DescribeAdapter(
                    request, timeout=_DESCRIBE_SECONDS, metadata=worker.metadata
                )
                ranks[adapter.engine_name] = reply.rank
        if (total := sum(ranks.get(adapter.engine_name, 0) for adapter in adapters)) > most > 0:
            raise RequestError(400, f"the adapters' ranks sum to {total}, and --max-lora-rank is {most}", param="lora")
