"""Reads a profile from the reply of `GET /admin/cluster`, live or saved."""

import asyncio
import math
from collections.abc import Sequence
from dataclasses import asdict, astuple
from pathlib import Path
from statistics import median, median_low
from typing import Annotated, Any, Literal

import aiohttp
import msgspec

from baton.scheduling.cost import CostModel
from baton.scheduling.deadlines import GapTargets
from baton.simulate.errors import SimulationError
from baton.simulate.profile import Profile, WorkerProfile

TIMEOUT_SECONDS = 10

_Count = Annotated[int, msgspec.Meta(ge=1)]


class _Cluster(msgspec.Struct):
    workers: list[dict[str, Any]]


class _Group(msgspec.Struct):
    size: _Count
    in_lock_step: bool = True


class _Worker(msgspec.Struct):
    cost: CostModel
    block_size: _Count
    kv_total_tokens: _Count
    max_streams: _Count
    kv_total_bytes: Annotated[int, msgspec.Meta(ge=0)] = 0
    gap_target_seconds: Annotated[float, msgspec.Meta(ge=0)] | None = None
    pace_seconds: Annotated[float, msgspec.Meta(ge=0)] | None = None
    noise: Annotated[float, msgspec.Meta(ge=0, le=1)] = 0.0
    group: _Group | None = None
    role: Literal["context", "generation"] = "generation"

    @property
    def gaps(self) -> GapTargets:
        gaps = GapTargets.of(self.cost, self.gap_target_seconds)
        return gaps._replace(pace=min(self.pace_seconds or gaps.pace, gaps.longest))

    @property
    def group_size(self) -> int:
        return self.group.size if self.group and self.group.in_lock_step else 1

    def __post_init__(self) -> None:
        for name, seconds in asdict(self.cost).items():
            if not 0 <= seconds < math.inf:
                raise ValueError(f"cost.{name} must be 0 or more, but is {seconds}")
        if not (self.cost.decode_seconds(1, 0) and self.cost.prefill_seconds(1)):
            raise ValueError("its cost makes decoding or prefill free; give at least cost.step and cost.prefill_token")


def load_profile(source: str, api_key: str | None = None) -> Profile:
    """Reads a router's URL or a file, and takes each role's medians over the first model's ready workers.

    A role without workers gets the other role's medians.
    """
    content = asyncio.run(_fetch(source, api_key)) if source.startswith(("http://", "https://")) else _read(source)
    try:
        listed = msgspec.json.decode(content, type=_Cluster).workers
    except msgspec.DecodeError as error:
        raise SimulationError(f"{source} is not a profile: {error}") from error
    workers = []
    for position, fields in enumerate(listed):
        if fields.get("state", "ready") == "ready" and fields.get("model") == listed[0].get("model"):
            try:
                workers.append(msgspec.convert(fields, _Worker))
            except msgspec.ValidationError as error:
                raise SimulationError(f"{source}, workers[{position}]: {error}") from error
    if not workers:
        raise SimulationError(f"{source} lists no ready worker")
    context, generation = (
        _typical([worker for worker in workers if worker.role == role] or workers) for role in ("context", "generation")
    )
    return Profile(source, context, generation)


def _typical(workers: Sequence[_Worker]) -> WorkerProfile:
    cost = CostModel(*map(median, zip(*(astuple(worker.cost) for worker in workers), strict=True)))
    return WorkerProfile(
        cost,
        gap_target=median(worker.gaps.longest for worker in workers),
        block_size=median_low(worker.block_size for worker in workers),
        kv_total_tokens=median_low(worker.kv_total_tokens for worker in workers),
        max_streams=median_low(worker.max_streams for worker in workers),
        kv_bytes_per_token=median_low(worker.kv_total_bytes // worker.kv_total_tokens for worker in workers),
        noise=median(worker.noise for worker in workers),
        group_size=median_low(worker.group_size for worker in workers),
        pace=median(worker.gaps.pace for worker in workers),
    )


def _read(path: str) -> bytes:
    try:
        return Path(path).read_bytes()
    except OSError as error:
        raise SimulationError(f"cannot read the profile {path}: {error.strerror}") from error


async def _fetch(base_url: str, api_key: str | None) -> bytes:
    url = base_url.rstrip("/").removesuffix("/admin/cluster").removesuffix("/v1") + "/admin/cluster"
    headers = {"Authorization": f"Bearer {api_key}"} if api_key else None
    try:
        async with aiohttp.request(
            "GET", url, headers=headers, timeout=aiohttp.ClientTimeout(TIMEOUT_SECONDS)
        ) as reply:
            if reply.status != 200:
                hint = "; check --api-key" if reply.status in (401, 403) else ""
                raise SimulationError(f"{url} answered HTTP {reply.status}{hint}")
            return await reply.read()
    except (aiohttp.ClientError, TimeoutError) as error:
        raise SimulationError(f"cannot read {url}: {str(error) or 'timed out'}") from error
