"""How a user's commands talk to their running `baton up`, on a socket that no other user may use.

Each message is a line of JSON. `baton up` first sends its `ClusterInfo`, and then answers one `ScaleRequest` or
`UpdateRequest`.
"""

import contextlib
import ipaddress
import socket
from collections.abc import Iterator
from io import BufferedRWPair
from urllib.parse import SplitResult, urlsplit

import msgspec
import psutil

from baton.common.fork_proxy import is_own_user
from baton.common.network import join_address
from baton.common.settings import Role
from baton.common.updates import control_address

_INFO_SECONDS = 5


class ClusterInfo(msgspec.Struct):
    scheme: str
    host: str | None  # the IP address on which its routers listen, or None with --uds
    admin_key: str | None


class ScaleRequest(msgspec.Struct, tag=True):
    model: str | None  # the first, if None
    counts: dict[Role, int]
    add_model: str | None = None


class ScaleReply(msgspec.Struct):
    error: str | None = None
    workers: list[str] = []


def split_url(url: str) -> SplitResult:
    return urlsplit(url if "://" in url else f"http://{url}")


@contextlib.contextmanager
def own_cluster(url: SplitResult, seconds: float = _INFO_SECONDS) -> Iterator[tuple[ClusterInfo, BufferedRWPair]]:
    """Connects to this user's `baton up` at a URL on this machine. Raises OSError or ValueError if there is none."""
    with socket.socket(socket.AF_UNIX) as connection, connection.makefile("rwb") as lines:
        connection.settimeout(_INFO_SECONDS)
        connection.connect(control_address(_port(url)))
        if not (is_own_user(connection) and all(map(_is_of_this_machine, _addresses(url)))):
            raise PermissionError
        info = msgspec.json.decode(lines.readline(), type=ClusterInfo)
        connection.settimeout(seconds)
        yield info, lines


def own_admin_key(url: SplitResult) -> tuple[SplitResult, str] | None:
    """If the URL leads to a router of this user's `baton up`: where to send its admin key, and the key."""
    with contextlib.suppress(OSError, ValueError), own_cluster(url) as (info, _):
        if not (info.admin_key and info.host and info.scheme == url.scheme):
            return None
        for address in _addresses(url):
            if info.host in (address, "::") or (info.host == "0.0.0.0" and ":" not in address):
                # `localhost` is two addresses, and another user may listen on the other. With TLS the name is checked.
                netloc = url.netloc if url.scheme == "https" else join_address(address, _port(url))
                return url._replace(netloc=netloc), info.admin_key
    return None


def _port(url: SplitResult) -> int:
    return url.port or (443 if url.scheme == "https" else 80)


def _addresses(url: SplitResult) -> list[str]:
    return [str(found[4][0]) for found in socket.getaddrinfo(url.hostname, None, type=socket.SOCK_STREAM)]


def _is_of_this_machine(address: str) -> bool:
    parsed = ipaddress.ip_address(address)
    interfaces = (each.address for interface in psutil.net_if_addrs().values() for each in interface)
    return parsed.is_loopback or parsed.is_unspecified or address in interfaces
