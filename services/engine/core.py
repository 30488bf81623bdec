"""vLLM's engine core, which also records the weights that it loaded and notices when a rank dies."""

import sys
import threading
from dataclasses import asdict
from typing import Any

from vllm.v1.engine.core import EngineCore

from baton.engine.kv.identity import KvIdentity
from baton.engine.lock_step import Group
from baton.engine.model.adapter_revisions import AdapterRevisions
from baton.engine.model.loaded_weights import LoadedWeights


class BatonCore(EngineCore):
    def __init__(
        self, config: Any, executor: Any, identity: KvIdentity, *, log_stats: bool, group: Group | None = None
    ) -> None:
        self.group = group
        self.adapter_revisions = AdapterRevisions()
        self.has_lost_a_rank = threading.Event()
        self.max_cpu_loras = lift_adapter_bound(config)
        super().__init__(config, executor, log_stats, executor_fail_callback=self.has_lost_a_rank.set)
        self.loaded = identity.fingerprint(config, self._loaded_weights())

    def gather(self, own: Any) -> list[Any]:
        """Returns the value of each data-parallel rank that steps with this one, and its own. All must call it."""
        return self.group.lock_step.gather(own) if self.group else [own]

    def _loaded_weights(self) -> list[LoadedWeights]:
        """A rank's KV comes from the other ranks' experts too."""
        own = list(map(asdict, self.collective_rpc("loaded_weights")))
        return [LoadedWeights(**each) for rank in self.gather(own) for each in rank]


def lift_adapter_bound(config: Any) -> int:
    """Returns the bound, which `EngineAdapters` keeps instead.

    vLLM would also evict an adapter that is in use, and then read its files again during a step, when they may have
    changed or gone.
    """
    if not (lora := config.lora_config):
        return 0
    bound, lora.max_cpu_loras = lora.max_cpu_loras, sys.maxsize
    return int(bound)
