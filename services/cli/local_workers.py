"""The models and workers of a `baton up`, from its start through each `baton scale`."""

import argparse
import itertools
from collections import Counter
from collections.abc import Callable, Container, Mapping, Sequence
from pathlib import Path
from typing import Any

from baton.cli import devices, machine
from baton.cli.checkpoint import Checkpoint
from baton.cli.cpu_memory import fit_in_memory
from baton.cli.data_dir import naming_failures, write_private
from baton.cli.models import Model
from baton.cli.services import LOOPBACK
from baton.cli.supervisor import Service
from baton.cli.worker_spec import WorkerSpec
from baton.common.errors import StartError
from baton.common.network import free_ports, join_address
from baton.common.settings import ROLES, Role

_PORT_SETTINGS = ("port", "http_port", "kv_port")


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
        self.models: dict[str, Model] = {}
        self.addresses_file = folder / "workers"
        self.gpus = machine.visible_gpus()
        self._checkpoints: dict[str, Checkpoint] = {}
        self._args = args
        self._folder = folder
        self._shared = shared
        self._inspect = inspect
        self._reserved_ports = reserved_ports

    @property
    def first_model(self) -> Model:
        return next(iter(self.models.values()))

    def of(self, model: Model, role: Role | None = None) -> list[WorkerSpec]:
        return [each for each in self.services if each.model is model and role in (None, each.role)]

    def add_model(self, model: Model) -> None:
        """A further model that has been left without workers may be added again, with other flags."""
        known = self.models.get(model.name)
        if known and (known.is_first or self.of(known) or not self.services):
            raise StartError(f"the model {model.name!r} is served already; --served-model-name gives it more names")
        self.models[model.name] = model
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
            workers = fit_in_memory([self._at_start(needs_context=True), workers], [], self._args)
            devices.assign_cores(workers, machine.usable_cores())
        self._register(workers)

    def plan_more(self, model: Model, counts: Mapping[Role, int]) -> list[WorkerSpec]:
        workers, running = self._new(model, counts), list(self.services)
        devices.assign_beside(running, workers, self.gpus)
        if not self.gpus:
            fit_in_memory([workers], running, self._args)
        self._register(workers)
        return workers

    def remove(self, workers: Sequence[WorkerSpec]) -> None:
        for worker in workers:
            del self.services[worker]
        self.write_addresses()

    def write_addresses(self) -> None:
        """Writes the file from which the routers learn where the workers are."""
        lines = (f"{join_address(LOOPBACK, worker.settings['port'])}\n" for worker in self.services)
        with naming_failures(self._folder):
            write_private(self.addresses_file, "".join(lines))

    def summary(self) -> str:
        used = {device for worker in self.services for device in worker.devices}
        where = f"{len(used)} of {len(self.gpus)} GPUs" if self.gpus else f"{len(machine.usable_cores())} CPU cores"
        roles = Counter(worker.role for worker in self.services)
        workers = " and ".join(f"{count} {role} worker{'s' * (count > 1)}" for role, count in roles.items())
        return f"{where}, with {workers}"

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
            namesakes = [name for name in self.models if Path(name).name == Path(model.name).name]
            prefix = f"{Path(model.name).name}{namesakes.index(model.name) or ''}-"
        taken = {worker.name for worker in self.services}
        names = (name for index in itertools.count() if (name := f"{prefix}{role}-{index}") not in taken)
        return list(itertools.islice(names, count))

    def _register(self, workers: Sequence[WorkerSpec]) -> None:
        for worker in workers:
            if self.gpus:
                worker.variables["CUDA_VISIBLE_DEVICES"] = ",".join(worker.devices)
            else:
                worker.settings |= {"cpus": ",".join(worker.devices), "core_table": str(self._folder / "cores")}
            worker.settings |= zip(_PORT_SETTINGS, free_ports(len(_PORT_SETTINGS), self._reserved_ports), strict=True)
            self.services[worker] = worker.service(self._args, self._shared)
