"""The command and the environment of each process that `baton up` runs."""

import dataclasses
import logging
import secrets
import shutil
import sys
from pathlib import Path

from baton.cli.supervisor import Service
from baton.common.environment import variable_name
from baton.common.settings import RouterSettings, WorkerSettings

logger = logging.getLogger(__name__)

LOOPBACK = "127.0.0.1"
_REDIS_MEMORY = "512mb"


def private_redis(services: list[Service], folder: Path, port: int) -> str | None:
    program = shutil.which("redis-server") or shutil.which("valkey-server")
    if not program:
        logger.warning(
            "No redis-server was found, so these are off: resumable requests, request records and stored responses. "
            "Install it, or give --redis"
        )
        return None
    password, config = secrets.token_hex(16), folder / "redis.conf"
    config.write_text(
        f'bind {LOOPBACK}\nport {port}\nrequirepass {password}\nsave ""\nlogfile /dev/null\ndir "{folder}"\n'
        f"maxmemory {_REDIS_MEMORY}\nmaxmemory-policy volatile-lru\nhz 2\n"
    )
    services.append(Service("redis", [program, str(config)], stop_order=2))
    return f"redis://:{password}@{LOOPBACK}:{port}"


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
