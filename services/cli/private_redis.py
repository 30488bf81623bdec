"""The Redis that `baton up` runs for itself."""

import logging
import mmap
import secrets
import shutil
from pathlib import Path

from baton.cli.data_dir import DataDir, naming_failures, write_private
from baton.cli.services import LOOPBACK
from baton.cli.supervisor import Service

logger = logging.getLogger(__name__)

# Under `appendfsync always` Redis exits when a write fails. As it is, a full disk leaves it serving reads and naming
# the cause, and routers wait until a write is in the file before they acknowledge it.
_CONFIG = """\
bind {host}
port {port}
requirepass {password}
appendonly yes
appendfsync everysec
aof-load-truncated yes
save ""
maxmemory 512mb
maxmemory-policy noeviction
logfile /dev/stderr
loglevel warning
hz 2
"""


def redis_program() -> str | None:
    return shutil.which("redis-server") or shutil.which("valkey-server")


def private_redis(data: DataDir, port: int) -> tuple[Service, str] | None:
    """The service and its URL. The password is new at each start, which shuts out processes of earlier starts."""
    program = redis_program()
    if not program:
        logger.warning(
            "No redis-server was found, so these are off: resumable requests, request records, stored responses and "
            "the usage ledger. Install it, or give --redis"
        )
        return None
    password, config = secrets.token_hex(16), data.run / "redis.conf"
    with naming_failures(data.path):
        data.redis.mkdir(0o700, exist_ok=True)
        _tidy_after_a_crash(data.redis)
        write_private(config, _CONFIG.format(host=LOOPBACK, port=port, password=password))
    command = [str(Path(program).absolute()), str(config)]
    service = Service("redis", command, stop_order=2, private_folder=data.redis, is_quiet=True)
    return service, f"redis://:{password}@{LOOPBACK}:{port}"


def _tidy_after_a_crash(folder: Path) -> None:
    """Redis drops a last command that was cut short, but not the zeros that a power cut can leave in its place."""
    for unfinished in folder.glob("temp-rewriteaof-*"):
        unfinished.unlink()
    for log in folder.glob("*/*.incr.aof"):
        if not (end := log.stat().st_size):
            continue
        with log.open("r+b") as file:
            with mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as content:
                while end and not content[end - 1]:
                    end -= 1
            file.truncate(end)
