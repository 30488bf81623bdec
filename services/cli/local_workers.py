"""The models and workers of a `baton up`, from its start through each `baton scale` and `baton update`."""

import argparse
import contextlib
import itertools
import secrets
from collections import Counter
from collections.abc import Callable, Container, Hashable, Mapping, Sequence
from pathlib import Path
from typing import Any

import msgspec

from baton.cli import devices, machine
from baton.cli.checkpoint import Checkpoint
from baton.cli.cpu_memory import MEMORY, fit_in_memory, memory_beside_workers
from baton.cli.data_dir import naming_failures, write_private
from baton.cli.models import Model, served_names
from baton.cli.services import LOOPBACK
from baton.cli.supervisor import Service
from baton.cli.worker_spec import WorkerSpec
from baton.common.errors import NoRoom, StartError
from baton.common.network import free_port_run, join_address
from baton.common.ranks import PORT_SETTINGS, rank_port
from baton.common.settings import ROLES, Role
from baton.common.traffic import Traffic

_MODELS = "models"  # the resource of which each model needs one


class LocalWorkers:
    """Plans the workers. A `Supervisor` runs their `services`."""

    def __init__(
        self,
        args: argparse.Namespace,
        folder: Path,
        shared: Mapping[str, Any],
        inspect: Callable[[Model], Checkpoint],
        reserved_ports: Container[int],
    ) -> None:
        """`shared` holds the settings that all workers have in common."""
        self.services: dict[WorkerSpec, Service] = {}
        self.models: dict[str, Model] = {}  # by lineage
        self.shares: dict[str, dict[str, float]] = {}  # as in `Traffic`
        self.addresses_file = folder / "workers"
        self.traffic_file = folder / "traffic"
        self.gpus = machine.visible_gpus()
        self.room_socket = f"baton-{secrets.token_hex(8)}"
        # What the workers that are awake may take together. Memory is named only once the models do not fit in it.
        self.capacity: dict[str, float] = dict.fromkeys(self.gpus, 1.0)
        if args.max_awake_models:
            self.capacity[_MODELS] = args.max_awake_models
        self._memory = machine.free_memory() - memory_beside_workers(args)  # for workers
        self._checkpoints: dict[str, Checkpoint] = {}
        self._args = args
        self._folder = folder
        self._shared = shared
        self._inspect = inspect
        self._reserved_ports = reserved_ports

    @property
    def first_model(self) -> Model:
        return next(iter(self.models.values()))

    @property
    def needs(self) -> dict[Hashable, dict[str, float]]:
        """What each model's workers take together, by the `id` of the model."""
        needs: dict[Hashable, dict[str, float]] = {}
        for worker in list(self.services):
            total = needs.setdefault(id(worker.model), {_MODELS: 1})
            total |= {name: total.get(name, 0) + amount for name, amount in worker.needs.items()}
        return needs

    @property
    def takes_turns(self) -> bool:
        models = self.needs.values()
        totals = {name: sum(needs.get(name, 0) for needs in models) for name in self.capacity}
        return len(models) > 1 and any(total > self.capacity[name] for name, total in totals.items())

    @property
    def worker_ids(self) -> list[str]:
        return [name for worker in self.services for name in worker.worker_ids]

    def of(self, model: Model, role: Role | None = None) -> list[WorkerSpec]:
        return [each for each in self.services if each.model is model and role in (None, each.role)]

    def find(self, name: str) -> Model:
        """By a name that clients use, or else by the name that `baton up` was given, or by its present source."""
        models = sorted(self.models.values(), key=lambda model: not self.of(model))
        by_source = (model for model in models if name in (model.lineage, model.name))
        if found := next((model for model in models if name in served_names(model)), None) or next(by_source, None):
            return found
        raise StartError(f"no model is named {name!r}; there are: {', '.join(self.models)}")

    def inspect_again(self, model: Model) -> None:
        self._checkpoints[model.name] = self._inspect(model)

    def add_model(self, model: Model) -> None:
        """A further model that has been left without workers may be added again, with other flags."""
        known = self.models.get(model.lineage)
        if known and (known.is_first or self.of(known) or not self.services):
            raise StartError(f"the model {model.name!r} is served already; --served-model-name gives it more names")
        self.models[model.lineage] = model
        self._checkpoints.pop(model.name, None)

    def plan_start(self) -> None:
        needs_context = self._args.disaggregate == "always" or bool(self.first_model.role_flags["context"])
        workers = self._at_start(needs_context=needs_context)
        if not workers:
            raise StartError("a cluster needs at least one worker")
        if self.gpus:
            devices.assign_gpus(workers, self.gpus)
            devices.divide_shared_gpus(workers, self.gpus, self.first_model.option(devices.MEMORY_FLAG), self._folder)
        else:
            is_group = self.first_model.group_size("generation") > 1  # whose ranks are there to use the cores
            workers = self._fit_at_start([self._at_start(needs_context=needs_context or not is_group), workers])
            devices.assign_cores(workers, machine.usable_cores())
        self._register(workers)

    def plan_more(self, model: Model, counts: Mapping[Role, int], *, may_take_turns: bool = False) -> list[WorkerSpec]:
        """Raises NoRoom if they do not fit beside the others. Workers that may take turns need only fit alone."""
        workers, running = self._new(model, counts), list(self.services)
        devices.assign_beside(running, workers, self.gpus, may_take_turns=may_take_turns)
        if not self.gpus:
            self._fit_later(workers, running, may_take_turns=may_take_turns)
        self._register(workers)
        return workers

    def plan_successor(self, model: Model, worker: WorkerSpec, *, takes_its_place: bool = False) -> WorkerSpec:
        """Plans a worker of another version. Raises NoRoom if it fits neither beside the others nor in that place."""
        (new,), running = self._new(model, {worker.role: 1}), list(self.services)
        if not self.gpus:
            new.devices = worker.devices  # it will soon have them to itself
            self._fit_successor(new, worker, takes_its_place=takes_its_place)
        elif takes_its_place and new.ranks == worker.ranks:
            new.devices, new.flags = worker.devices, list(worker.flags)
            new.settings["load_locks"] = worker.settings.get("load_locks", ())
        else:
            staying = [each for each in running if not (takes_its_place and each is worker)]
            devices.assign_beside(staying, [new], self.gpus)
        self._register([new])
        return new

    def remove(self, workers: Sequence[WorkerSpec]) -> None:
        for worker in workers:
            del self.services[worker]
        self.write_addresses()

    def write_addresses(self) -> None:
        """Writes the file from which the routers learn where the workers are."""
        lines = (f"{join_address(LOOPBACK, port)}\n" for worker in self.services for port in worker.ports("port"))
        with naming_failures(self._folder):
            write_private(self.addresses_file, "".join(lines))
        self.write_traffic()

    def set_shares(self, lineage: str, shares: dict[str, float] | None) -> None:
        """None ends the update, after which the routers go by the workers that there are."""
        self.shares.pop(lineage, None)
        self.shares |= {lineage: shares} if shares else {}
        self.write_traffic()

    def write_traffic(self, leaving: Container[WorkerSpec] = ()) -> None:
        kept = {*self.shares, *(worker.model.lineage for worker in self.services if worker not in leaving)}
        traffic = Traffic(self.shares, [lineage for lineage in self.models if lineage not in kept])
        with naming_failures(self._folder):
            write_private(self.traffic_file, msgspec.json.encode(traffic).decode())

    def summary(self) -> str:
        used = {device for worker in self.services for device in worker.devices}
        where = f"{len(used)} of {len(self.gpus)} GPUs" if self.gpus else f"{len(machine.usable_cores())} CPU cores"
        kinds = []
        for (role, size), count in Counter((worker.role, worker.size) for worker in self.services).items():
            plural = "s" * (count > 1)
            kinds.append(f"{count} {role} " + (f"group{plural} of {size} ranks" if size > 1 else f"worker{plural}"))
        return f"{where}, with {' and '.join(kinds)}"

    def _fit_at_start(self, choices: Sequence[list[WorkerSpec]]) -> list[WorkerSpec]:
        """If the models do not fit together, each is planned as if it had the machine to itself."""
        free = machine.free_memory()
        with contextlib.suppress(NoRoom):
            return fit_in_memory(choices, [], self._args, free)
        self.capacity[MEMORY] = self._memory
        by_model = (
            [[each for each in choice if each.model is model] for choice in choices] for model in self.models.values()
        )
        return [worker for own in by_model if all(own) for worker in fit_in_memory(own, [], self._args, free)]

    def _fit_later(self, workers: list[WorkerSpec], running: Sequence[WorkerSpec], *, may_take_turns: bool) -> None:
        try:
            if MEMORY not in self.capacity:
                fit_in_memory([workers], running, self._args, machine.free_memory())
                return
        except NoRoom:
            if not may_take_turns:
                raise
        own = sum(each.needs[MEMORY] for each in self.of(workers[0].model))
        fit_in_memory([workers], running, self._args, int(self._memory - own))
        self.capacity[MEMORY] = self._memory

    def _fit_successor(self, new: WorkerSpec, worker: WorkerSpec, *, takes_its_place: bool) -> None:
        """It keeps the other's dtype and cache, rather than be the worse for ever for a short lack of memory."""
        if takes_its_place:
            fit_in_memory(
                [[new]], [worker, *self.services], self._args, machine.free_memory() + int(worker.needs[MEMORY])
            )
        else:
            self._fit_later([new], list(self.services), may_take_turns=False)
            if worker.dtype == "float32" and new.dtype not in ("float32", None, new.model.dtype(new.role)):
                raise NoRoom(f"too little memory for {new.name} in float32")
        new.settings["kv_cache_cap"] = worker.settings["kv_cache_cap"]

    def _at_start(self, *, needs_context: bool) -> list[WorkerSpec]:
        """The first model takes the GPUs that the others leave."""
        first, *others = self.models.values()
        further = [worker for model in others for worker in self._new(model, model.counts)]
        free = max(0, len(self.gpus) - sum(worker.ranks for worker in further))
        ranks = {role: first.ranks(role) for role in ROLES}
        return self._new(first, devices.worker_counts(free, first.counts, ranks, needs_context=needs_context)) + further

    def _new(self, model: Model, counts: Mapping[Role, int | None]) -> list[WorkerSpec]:
        if model.name not in self._checkpoints:
            self._checkpoints[model.name] = self._inspect(model)
        return [
            WorkerSpec(name, role, model, self._checkpoints[model.name], dtype=model.dtype(role))
            for role, count in counts.items()
            for name in self._free_names(model, role, count or 0)
        ]

    def _free_names(self, model: Model, role: Role, count: int) -> list[str]:
        prefix = ""
        if not model.is_first:
            namesakes = [name for name in self.models if Path(name).name == Path(model.lineage).name]
            prefix = f"{Path(model.lineage).name}{namesakes.index(model.lineage) or ''}-"
        taken = {worker.name for worker in self.services}
        names = (name for index in itertools.count() if (name := f"{prefix}{role}-{index}") not in taken)
        return list(itertools.islice(names, count))

    def _register(self, workers: Sequence[WorkerSpec]) -> None:
        for worker in workers:
            if self.gpus:
                worker.variables["CUDA_VISIBLE_DEVICES"] = ",".join(worker.devices)
                worker.needs = dict.fromkeys(worker.devices, devices.gpu_share(worker))
            else:
                worker.settings |= {"cpus": ",".join(worker.devices), "core_table": str(self._folder / "cores")}
            worker.settings["room_socket"] = self.room_socket
            # A group's ranks meet on one of the ports that a further rank would have.
            ports = free_port_run(rank_port(0, worker.size + (worker.size > 1)), self._reserved_ports)
            worker.settings |= zip(PORT_SETTINGS, ports, strict=False)
            self.services[worker] = worker.service(self._args, self._shared)
