"""vLLM's engine core, which also records the weights that it loaded and notices when a rank dies."""

import sys
import threading
from typing import Any

from vllm.v1.engine.core import EngineCore

from baton.engine.kv.identity import KvIdentity
from baton.engine.lock_step import Group
from baton.engine.model.adapter_revisions import AdapterRevisions


class BatonCore(EngineCore):
    def __init__(
        self, config: Any, executor: Any, identity: KvIdentity, *, log_stats: bool, group: Group | None = None
    ) -> None:
        self.group = group
        self.adapter_revisions = AdapterRevisions()
        self.has_lost_a_rank = threading.Event()
        self.max_cpu_loras = lift_adapter_bound(config)
        super().__init__(config, executor, log_stats, executor_fail_callback=self.has_lost_a_rank.set)
        self.loaded = identity.fingerprint(config, self.collective_rpc("loaded_weights"))


def lift_adapter_bound(config: Any) -> int:
    """Returns the bound, which `EngineAdapters` keeps instead.

    vLLM would also evict an adapter that is in use, and then read its files again during a step, when they may have
    changed or gone.
    """
    if not (lora := config.lora_config):
        return 0
    bound, lora.max_cpu_loras = lora.max_cpu_loras, sys.maxsize
    return int(bound)
