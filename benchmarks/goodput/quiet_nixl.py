"""vLLM's NIXL connector without its two CPU traps, so that the prefill/decode peer is measured at its best.

As shipped, NIXL's progress thread spins on a core while idle, and vLLM moves every worker to the last core.
"""

import sys
from typing import Any
from unittest import mock

from vllm.distributed import nixl_utils
from vllm.distributed.kv_transfer.kv_connector.v1.nixl.connector import NixlConnector

PROGRESS_THREAD_DELAY_MICROSECONDS = 100_000


class QuietNixlConnector(NixlConnector):  # type: ignore[misc]
    def __init__(self, vllm_config: Any, role: Any, kv_cache_config: Any) -> None:
        bindings = sys.modules[nixl_utils.NixlWrapper.__module__].nixlBind
        spinning_agent = bindings.nixlAgent

        def sleeping_agent(name: str, config: Any) -> Any:
            config.pthrDelay = PROGRESS_THREAD_DELAY_MICROSECONDS
            return spinning_agent(name, config)

        # Neither has an option, and both happen only while the connector is built.
        with mock.patch.object(bindings, "nixlAgent", sleeping_agent), mock.patch("os.sched_setaffinity"):
            super().__init__(vllm_config, role, kv_cache_config)
