"""The workers of `baton up`: each one's model, ports and devices."""

import argparse
import functools
import itertools
import logging
import os
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from baton.cli import machine
from baton.cli.checkpoint import Checkpoint
from baton.cli.data_dir import naming_failures, write_private
from baton.cli.devices import ROLES, memory_shares, seats, worker_counts
from baton.cli.flags import flags_of, read_settings
from baton.cli.models import Model
from baton.cli.services import LOOPBACK, service_of
from baton.cli.supervisor import Service
from baton.cli.vllm_flags import known_flags
from baton.common.dtypes import WHY_FLOAT32, prefers_float32
from baton.common.environment import variable_name
from baton.common.errors import StartError
from baton.common.network import free_ports, join_address
from baton.common.processes import share
from baton.common.settings import Role, WorkerSettings

logger = logging.getLogger(__name__)

MEMORY_FLAG = "--gpu-memory-utilization"
_SHARED_GPU_MEMORY = 0.85  # below vLLM's default, since each worker has a CUDA context too


@dataclass(eq=False)
class Member:
    model: Model
    role: Role
    name: str
    devices: Sequence[str] = ()  # its GPUs, or its cores
    dtype: str | None = None  # None if it is left to the engine
    flags: list[str] = field(default_factory=list)  # between those of its model and those of its role
    settings: dict[str, Any] = field(default_factory=dict)


class Crew:
    def __init__(
        self, args: argparse.Namespace, folder: Path, shared: Mapping[str, Any], inspect: Callable[[Model], Checkpoint]
    ) -> None:
        """`shared` are settings of every worker."""
        self.members: dict[Member, Service] = {}
        self.addresses_file = folder / "workers"
        self.models: dict[str, Model] = {}
        self.gpus = machine.visible_gpus()
        self._checkpoints: dict[str, Checkpoint] = {}
        self._args = args
        self._folder = folder
        self._shared = shared
        self._inspect = inspect

    def start(self, models: Sequence[Model], ports: Callable[[int], Iterator[int]]) -> str:
        """Returns a summary of the devices. The first model takes the GPUs that the others leave."""
        for model in models:
            self.add_model(model)
        first, *others = models
        taken = sum((model.counts[role] or 0) * model.ranks(role) for model in others for role in ROLES)
        ranks = {role: first.ranks(role) for role in ROLES}

        def crew(*, needs_context: bool) -> list[Member]:
            counts = worker_counts(max(0, len(self.gpus) - taken), first.counts, ranks, needs_context=needs_context)
            return [
                member
                for model in models
                for role in ROLES
                for member in self._new(model, role, counts[role] if model is first else model.counts[role] or 0)
            ]

        members = crew(needs_context=self._args.disaggregate == "always" or bool(first.role_flags["context"]))
        if not members:
            raise StartError("a cluster needs at least one worker")
        if self.gpus:
            devices = self._share_gpus(members)
        else:
            members = self._fit_in_memory(
                [crew(needs_context=True), members], self._args.routers * self._args.processes
            )
            devices = self._share_cores(members)
        self._enlist(members, ports(3 * len(members)))
        roles = Counter(member.role for member in members)
        workers = " and ".join(f"{count} {role} worker{'s' * (count > 1)}" for role, count in roles.items())
        return f"{devices}, with {workers}"

    def add_model(self, model: Model) -> None:
        if self.of(model.name) or (
            model.name in self.models and (self.models[model.name].is_first or not self.members)
        ):
            raise StartError(f"the model {model.name!r} is served already; --served-model-name gives it more names")
        self.models[model.name] = model
        self._checkpoints.pop(model.name, None)

    def checkpoint(self, model: Model) -> Checkpoint:
        if model.name not in self._checkpoints:
            self._checkpoints[model.name] = self._inspect(model)
        return self._checkpoints[model.name]

    def weight_bytes(self, member: Member) -> int:
        return self.checkpoint(member.model).loaded_bytes(member.dtype or member.model.dtype(member.role))

    @functools.cached_property
    def gpu_memory(self) -> dict[str, int]:
        return machine.gpu_memory()

    def of(self, model: str, role: Role | None = None) -> list[Member]:
        return [each for each in self.members if each.model.name == model and role in (None, each.role)]

    def grow(self, model: Model, counts: Mapping[Role, int]) -> list[Member]:
        """The running workers keep their devices. New ones get free GPUs, or the cores that are used least."""
        members = [member for role, count in counts.items() for member in self._new(model, role, count)]
        load = Counter(dict.fromkeys(self.gpus or machine.usable_cores(), 0))
        load.update(device for member in self.members for device in member.devices)
        for member in members:
            ranks = model.ranks(member.role)
            wanted = ranks if self.gpus else max(ranks, len(load) // (len(self.members) + len(members)))
            member.devices = sorted(load, key=load.__getitem__)[:wanted]
            if self.gpus and (len(member.devices) < ranks or any(load[gpu] for gpu in member.devices)):
                raise StartError(f"too few GPUs are free for {member.name}, which needs {ranks}")
            load.update(member.devices)
        if not self.gpus:
            self._fit_in_memory([members], 0)
        self._enlist(members, iter(free_ports(3 * len(members))))
        return members

    def dismiss(self, members: Sequence[Member]) -> None:
        for member in members:
            del self.members[member]
        self.list_addresses()

    def list_addresses(self) -> None:
        """Tells the routers."""
        lines = (f"{join_address(LOOPBACK, member.settings['port'])}\n" for member in self.members)
        with naming_failures(self._folder):
            write_private(self.addresses_file, "".join(lines))

    def _new(self, model: Model, role: Role, count: int) -> list[Member]:
        prefix = ""
        if not model.is_first:
            namesakes = [name for name in self.models if Path(name).name == Path(model.name).name]
            prefix = f"{Path(model.name).name}{namesakes.index(model.name) or ''}-"
        taken = {member.name for member in self.members}
        names = (name for index in itertools.count() if (name := f"{prefix}{role}-{index}") not in taken)
        return [Member(model, role, name) for name in itertools.islice(names, count)]

    def _share_gpus(self, members: Sequence[Member]) -> str:
        gpus, first = self.gpus, next(iter(self.models.values()))
        taken = seats(gpus, [member.model.ranks(member.role) for member in members])
        for member, seat in zip(members, taken, strict=True):
            member.devices = seat.gpus
        for member, seat in zip(members, taken, strict=True):
            if seat.tenants == 1:
                continue
            member.settings["load_locks"] = tuple(
                str(self._folder / f"gpu-{gpus.index(gpu)}.lock") for gpu in seat.gpus
            )
            if not member.model.is_first and member.model.option(MEMORY_FLAG):
                continue
            # A role's or a further model's own share stands. The cluster's is for each GPU, and its workers divide it.
            given = first.option(MEMORY_FLAG) or _SHARED_GPU_MEMORY
            try:
                whole = float(given)
            except ValueError:
                raise StartError(f"{MEMORY_FLAG} must be a number, not {given!r}") from None
            own = min(self._gpu_shares(gpu, whole, members)[member] for gpu in seat.gpus)
            member.flags.append(f"{MEMORY_FLAG}={own:.3f}")
        return f"{len({gpu for seat in taken for gpu in seat.gpus})} of {len(gpus)} GPUs"

    def _gpu_shares(self, gpu: str, whole: float, members: Sequence[Member]) -> dict[Member, float]:
        tenants = [member for member in members if gpu in member.devices]
        weights = [self.weight_bytes(each) // len(each.devices) for each in tenants]
        return dict(zip(tenants, memory_shares(whole, weights, self.gpu_memory.get(gpu)), strict=True))

    def _share_cores(self, members: Sequence[Member]) -> str:
        cores = machine.usable_cores()
        for index, member in enumerate(members):
            each = max(member.model.ranks(member.role), len(cores) // len(members))
            member.devices = share(cores, len(members), each)[index]
        return f"{len(cores)} CPU cores"

    def _fit_in_memory(self, choices: Sequence[list[Member]], routers: int) -> list[Member]:
        """The first of the choices that fits. The faster dtype gains more than a second worker, so it goes last."""
        for may_widen, members in itertools.product((True, False), choices):
            for member in members:
                member.dtype = self._cpu_dtype(member, may_widen=may_widen)
            try:
                self._limit_caches(members, routers)
            except StartError:
                if may_widen or members is not choices[-1]:
                    continue
                raise
            break
        for name, member in {each.model.name: each for each in members if self._prefers_float32(each.model)}.items():
            why = WHY_FLOAT32 if member.dtype == "float32" else "which is slow on this CPU, as float32 would not fit"
            logger.info("%s runs in %s, %s", name, member.dtype, why)
        return members

    def _cpu_dtype(self, member: Member, *, may_widen: bool) -> str | None:
        """The workers of a model must agree on it, so it is not left to each engine's view of the memory."""
        model = member.model
        known = [model.dtype(member.role), *map(model.dtype, ROLES), *(each.dtype for each in self.of(model.name))]
        if any(known) or not self._prefers_float32(model):
            return next(filter(None, known), None)
        return "float32" if may_widen else self.checkpoint(model).half_dtype

    def _prefers_float32(self, model: Model) -> bool:
        config = self.checkpoint(model).config
        return all(prefers_float32(config, functools.partial(model.option, role=role)) for role in ROLES)

    def _limit_caches(self, members: Sequence[Member], routers: int) -> None:
        weights = sum(map(self.weight_bytes, members)) // len(members)
        args, ranks = self._args, [member.model.ranks(member.role) for member in members]
        # Besides its ranks, a parallel worker has a process that schedules.
        others = routers + sum(count for count in ranks if count > 1)
        room = machine.cache_room(
            machine.free_memory(), weights + (args.kv_ram or 0), len(members), others, args.kv_cache_size
        )
        for member in members:
            member.settings["kv_cache_cap"] = min(room, args.kv_cache_cap)

    def _enlist(self, members: Sequence[Member], ports: Iterator[int]) -> None:
        for member in members:
            model, environment = member.model, {} if member.model.is_first else _without_vllms_variables()
            if self.gpus:
                environment["CUDA_VISIBLE_DEVICES"] = ",".join(member.devices)
            else:
                member.settings |= {"cpus": ",".join(member.devices), "core_table": str(self._folder / "cores")}
            member.settings |= {name: next(ports) for name in ("port", "http_port", "kv_port")}
            own = {"id": member.name, "model": model.name, "host": LOOPBACK, **self._shared, **member.settings}
            flags = (*model.flags, *member.flags, *model.role_flags[member.role])
            if member.dtype and not model.dtype(member.role):
                flags += (f"--dtype={member.dtype}",)
            settings = read_settings(WorkerSettings, self._args, vllm_args=flags, **own)
            self.members[member] = service_of(member.role, settings, environment, stop_order=1)


def _without_vllms_variables() -> dict[str, str]:
    names = map(variable_name, known_flags().keys() - flags_of(WorkerSettings))
    return {name: "" for name in names if name in os.environ}
