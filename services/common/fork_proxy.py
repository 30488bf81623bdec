"""`python -m baton.common.fork_proxy MODULE ARGUMENTS` is `python -m MODULE ARGUMENTS`, without the import of vLLM.

The proxy asks a fork server to run the module. It then passes signals on to the fork, and exits with the fork's status.
If the proxy is killed, so is the fork. If no server can run the module, the proxy becomes a plain `python -m`.
Every start waits for this module, so it imports only the standard library.
"""

import contextlib
import hashlib
import json
import os
import re
import select
import signal
import socket
import struct
import sys
from collections.abc import Mapping
from pathlib import Path

SERVER_VARIABLE = "BATON_FORK_SERVER"  # a random secret; processes that have the same one share their servers
TITLE_PREFIX = "proxy:"  # before the forked process's pid, in the name that `top` shows

# A fork may have its own values of these. All other variables must match the server's, since imports may read them.
LATE_VARIABLES = re.compile(
    r"BATON_\w+|CUDA_VISIBLE_DEVICES|VLLM_HOST_IP|VLLM_NIXL_SIDE_CHANNEL_\w+|(GLOO|NCCL)_SOCKET_IFNAME"
    r"|UCX_(NET_DEVICES|TCP_AF_PRIO|PROTO_INFO)|_|PWD|OLDPWD|SHLVL"
)
_FORWARDED_SIGNALS = (signal.SIGTERM, signal.SIGINT, signal.SIGHUP)
_IMPORT_SECONDS = 600
_CREDENTIALS = struct.Struct("3i")


def server_address(environment: Mapping[str, str]) -> str:
    """A digest of all that an import depends on, so that a process finds only a server that suits it."""
    early = sorted(item for item in environment.items() if not LATE_VARIABLES.fullmatch(item[0]))
    python = os.path.dirname(sys.executable), sys.version
    digest = hashlib.sha256(json.dumps([environment[SERVER_VARIABLE], python, early]).encode())
    return f"\0baton-fork-{digest.hexdigest()}"


def is_own_user(connection: socket.socket) -> bool:
    """An abstract socket has no file, and so no permissions."""
    return _peer(connection)[1] == os.getuid()


def _peer(connection: socket.socket) -> tuple[int, ...]:
    """The pid, user and group at the other end. The pid is 0 for a process that this container cannot see."""
    return _CREDENTIALS.unpack(connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, _CREDENTIALS.size))


def _fork(server: socket.socket, address: str, secret: str, arguments: list[str]) -> int | None:
    """Asks the server for a fork. Returns its pid, or None if there is no fork."""
    server.settimeout(_IMPORT_SECONDS)
    server.connect(address)
    if not (is_own_user(server) and _peer(server)[0]):
        return None
    # Streams that waited in the socket would stay open after this process's end, and its parent would wait for them.
    if server.recv(64) != b"ready":
        return None
    request = {
        "secret": secret,
        "arguments": arguments,
        "variables": {name: value for name, value in os.environ.items() if LATE_VARIABLES.fullmatch(name)},
        "folder": os.getcwd(),
        "cores": list(os.sched_getaffinity(0)),
    }
    lifeline, _ = os.pipe()  # its other end stays open for as long as this process lives
    signal.pthread_sigmask(signal.SIG_BLOCK, _FORWARDED_SIGNALS)  # until it is known which process they are for
    socket.send_fds(server, [json.dumps(request).encode()], [0, 1, 2, lifeline])
    kind, _, pid = server.recv(64).partition(b" ")
    server.settimeout(None)
    return int(pid) if kind == b"started" else None


def _stand_in(server: socket.socket, pid: int) -> None:
    def forward(number: int, _: object) -> None:
        with contextlib.suppress(ProcessLookupError):
            os.kill(pid, number)

    for number in _FORWARDED_SIGNALS:
        signal.signal(number, forward)
    # Without this pipe, a signal that came just before the wait would not be handled until after it.
    signals, signalled = os.pipe2(os.O_NONBLOCK)
    signal.set_wakeup_fd(signalled)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, _FORWARDED_SIGNALS)
    Path("/proc/self/comm").write_text(f"{TITLE_PREFIX}{pid}")
    while signals in select.select([server.fileno(), signals], [], [])[0]:
        os.read(signals, 64)
    # The forked process holds the connection too, so it ends only with both. A server that has died tells no status.
    status = int(server.recv(64).removeprefix(b"exited ") or -signal.SIGKILL)
    if status < 0:
        if -status != signal.SIGKILL:
            signal.signal(-status, signal.SIG_DFL)
        signal.raise_signal(-status)
    sys.exit(status)


def main() -> None:
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    if os.environ.get(SERVER_VARIABLE):
        address, pid = server_address(os.environ), None
        secret = os.environ.pop(SERVER_VARIABLE)  # so that the module does not ask to be forked again
        with socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET) as server:
            with contextlib.suppress(OSError):
                pid = _fork(server, address, secret, sys.argv[1:])
            if pid:
                _stand_in(server, pid)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, _FORWARDED_SIGNALS)
    os.execv(sys.executable, [sys.executable, "-m", *sys.argv[1:]])


if __name__ == "__main__":
    main()
