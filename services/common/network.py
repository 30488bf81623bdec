"""Addresses and listening sockets."""

import asyncio
import contextlib
import errno
import ipaddress
import random
import socket
from collections import deque
from collections.abc import Container
from pathlib import Path

import psutil

from baton.common.errors import StartError
from baton.common.fork_proxy import is_own_user

# Below the ports that Linux gives out by default, so that no connection takes one while its service is loading.
_SPARE_PORTS = range(10_000, 30_000)
_random = random.SystemRandom()
_given_ports: deque[int] = deque(maxlen=len(_SPARE_PORTS) // 10)
_MOST_TAKEN_PORTS = 200  # `free_port_run` gives up after this many ports that are in use


def join_address(host: str, port: int) -> str:
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


def resolve(host: str) -> ipaddress.IPv4Address | ipaddress.IPv6Address:
    try:
        return ipaddress.ip_address(socket.getaddrinfo(host, None)[0][4][0])
    except (OSError, UnicodeError) as error:
        raise StartError(f"cannot resolve the host {host!r}: {error}") from None


def is_ip_address(host: str) -> bool:
    try:
        return bool(ipaddress.ip_address(host))
    except ValueError:
        return False


def is_loopback(host: str) -> bool:
    return resolve(host).is_loopback


def reachable_host(host: str, advertise_host: str | None) -> str:
    """The IP address at which others reach a service that listens on `host`."""
    address = resolve(advertise_host or host)
    return str(resolve(socket.gethostname()) if address.is_unspecified else address)


def interface_of(host: str) -> str | None:
    """The network interface of this machine that has an IP address."""
    interfaces = psutil.net_if_addrs().items()
    return next((name for name, addresses in interfaces if any(each.address == host for each in addresses)), None)


def listen(host: str, port: int, *, shared: bool = False) -> socket.socket:
    address = resolve(host)
    try:
        return socket.create_server(
            (str(address), port),
            family=socket.AF_INET6 if address.version == 6 else socket.AF_INET,
            dualstack_ipv6=address.version == 6 and address.is_unspecified,
            reuse_port=shared,
            backlog=8192,
        )
    except OSError as error:
        cause = "the port is taken" if error.errno == errno.EADDRINUSE else error.strerror
        raise StartError(f"cannot listen on {join_address(host, port)}: {cause}") from None


def listen_unix(path: str) -> socket.socket:
    """A path that starts with a zero byte is abstract. A file that a dead process has left is replaced."""
    listener = socket.socket(socket.AF_UNIX)
    try:
        with socket.socket(socket.AF_UNIX) as probe:
            if path[0] != "\0" and Path(path).is_socket() and probe.connect_ex(path) == errno.ECONNREFUSED:
                Path(path).unlink()
        listener.bind(path)
    except OSError as error:
        listener.close()
        raise StartError(f"cannot listen on {path.lstrip(chr(0))}: {error.strerror or error}") from None
    listener.listen(8192)
    return listener


async def connect_to_own_process(address: str) -> tuple[asyncio.StreamReader, asyncio.StreamWriter]:
    """Raises OSError unless a process of this user listens on the abstract socket. uvloop cannot open one itself."""
    with socket.socket(socket.AF_UNIX) as connection:
        connection.setblocking(False)
        connection.connect(address)
        if not is_own_user(connection):
            raise PermissionError
        return await asyncio.open_unix_connection(sock=connection.dup())


def free_ports(count: int, reserved: Container[int] = ()) -> list[int]:
    return [free_port_run(1, reserved)[0] for _ in range(count)]


def free_port_run(length: int, reserved: Container[int] = ()) -> range:
    """Consecutive ports that are free now. Recent calls' ports are left out, as they may not be listening yet."""
    for _ in range(_MOST_TAKEN_PORTS):
        first = _random.choice(_SPARE_PORTS)
        ports = range(first, first + length)
        if not any(port in reserved or port in _given_ports for port in ports):
            with contextlib.suppress(StartError):
                for port in ports:
                    listen("127.0.0.1", port).close()
                _given_ports.extend(ports)
                return ports
    raise StartError(f"cannot find {length} free ports in a row from {_SPARE_PORTS[0]} to {_SPARE_PORTS[-1]}")
