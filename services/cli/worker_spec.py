"""One worker or data-parallel group of `baton up`, as it is planned: its model, role, devices and flags."""

import argparse
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from baton.cli.checkpoint import Checkpoint
from baton.cli.flags import flags_of, read_settings
from baton.cli.models import Model
from baton.cli.services import LOOPBACK, service_of
from baton.cli.supervisor import Service
from baton.cli.vllm_flags import known_flags
from baton.common.environment import variable_name
from baton.common.ranks import rank_id, rank_port
from baton.common.settings import Role, WorkerSettings


@dataclass(eq=False)
class WorkerSpec:
    name: str
    role: Role
    model: Model
    checkpoint: Checkpoint
    devices: Sequence[str] = ()  # its GPUs, or its cores
    dtype: str | None = None  # None if it is left to the engine
    # What `baton up` has chosen for it. The flags go after those of its model, and before those of its role.
    flags: list[str] = field(default_factory=list)
    settings: dict[str, Any] = field(default_factory=dict)
    variables: dict[str, str] = field(default_factory=dict)
    needs: dict[str, float] = field(default_factory=dict)  # while awake: bytes of memory, or shares of its GPUs

    @property
    def ranks(self) -> int:
        return self.model.ranks(self.role)

    @property
    def size(self) -> int:
        """How many workers the routers see: one for each data-parallel rank."""
        return self.model.group_size(self.role)

    @property
    def worker_ids(self) -> list[str]:
        return [rank_id(self.name, rank) for rank in range(self.size)] if self.size > 1 else [self.name]

    def ports(self, setting: str) -> list[int]:
        return [rank_port(self.settings[setting], rank) for rank in range(self.size)]

    @property
    def weight_bytes(self) -> int:
        """Data-parallel ranks divide the experts, which are nearly all the weights of a model that has them."""
        return self.checkpoint.loaded_bytes(self.dtype) * (1 if self.checkpoint.has_experts else self.size)

    def service(self, args: argparse.Namespace, shared: Mapping[str, Any]) -> Service:
        """`shared` holds the settings that all workers have in common."""
        flags = (*self.model.flags, *self.flags, *self.model.role_flags[self.role])
        if self.dtype and not self.model.dtype(self.role):
            flags += (f"--dtype={self.dtype}",)
        own = {"id": self.name, "model": self.model.name, "host": LOOPBACK, **shared, **self.settings}
        own |= {"lineage": self.model.lineage, "rollout": self.model.rollout}
        variables = self.variables | ({} if self.model.is_first else _without_vllms_variables())
        settings = read_settings(WorkerSettings, args, vllm_args=flags, **own)
        return service_of(self.role, settings, variables, stop_order=1)


def _without_vllms_variables() -> dict[str, str]:
    names = map(variable_name, known_flags().keys() - flags_of(WorkerSettings))
    return {name: "" for name in names if name in os.environ}
