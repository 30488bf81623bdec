"""The command and the environment of each process that `baton up` runs."""

import dataclasses
import sys

from baton.cli.supervisor import Service
from baton.common.environment import variable_name
from baton.common.settings import RouterSettings, WorkerSettings

LOOPBACK = "127.0.0.1"


def service_of(
    command: str,
    settings: RouterSettings | WorkerSettings,
    environment: dict[str, str] | None = None,
    stop_order: int = 0,
) -> Service:
    """Settings travel in the environment, where other users cannot read the keys."""
    variables = {"BATON_CONFIG": "", **(environment or {})}  # the file is in the settings already
    for field in dataclasses.fields(settings):
        if field.metadata:
            value = getattr(settings, field.name)
            text = ",".join(value) if isinstance(value, tuple) else "" if value is None else str(value)
            variables[variable_name(field.name)] = text
    argv = [sys.executable, "-m", "baton.cli", command, f"--id={settings.id}", *settings.vllm_args]
    return Service(settings.id or command, argv, variables, stop_order)
