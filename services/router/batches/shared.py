"""What the batches of one router have in common."""

from collections.abc import Awaitable, Callable
from dataclasses import dataclass

from baton.router.batches.answers import Reply
from baton.router.batches.feeder import Attempt
from baton.router.batches.files import Files
from baton.router.batches.storage import Storage
from baton.router.metrics import RouterMetrics
from baton.router.pool.pools import Pools
from baton.router.request.caller import Caller
from baton.state.usage import UsageLedger


@dataclass(frozen=True, slots=True)
class Shared:
    router_id: str
    max_line_bytes: int
    storage: Storage
    files: Files
    pools: Pools
    metrics: RouterMetrics
    ledger: UsageLedger | None
    find_caller: Callable[[str, str], Caller | None]  # by its name and credential, while it has a key
    send: Callable[[Caller, str, bytes, Attempt], Awaitable[Reply]]
