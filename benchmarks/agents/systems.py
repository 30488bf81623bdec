"""The systems that serve the conversations. Every one has the same engine cache for each core."""

import json
import sys
from collections.abc import Sequence
from functools import partial

from baton.common.network import free_ports
from benchmarks.agents.workload import BLOCK
from benchmarks.goodput.processes import Server
from benchmarks.goodput.systems import SYSTEMS, Launcher, Systems, baton
from benchmarks.tools import install_beside

# It wants an older protobuf than Baton does, so it gets only what its file system tier imports.
_LMCACHE = ("lmcache==0.5.7.post1", "aiofile", "aiofiles", "caio", "nvtx", "sortedcontainers")
_LMCACHE += ("opentelemetry-exporter-prometheus",)


def _baton(launcher: Launcher, flags: Sequence[str] = (), *, disk: bool = True) -> Server:
    setup = launcher.setup
    own = [f"--kv-cache-size={setup.cache_bytes_per_core}", f"--max-model-len={setup.max_model_len}", *flags]
    return baton(launcher, [*own, *([f"--kv-disk={launcher.new_folder()}"] if disk else [])])


def _replicas_with_lmcache(launcher: Launcher) -> Server:
    """One LMCache server for both, with 1 GB of RAM over the disk."""
    variables = {"PYTHONPATH": str(install_beside("lmcache", *_LMCACHE)), "LMCACHE_TRACK_USAGE": "false"}
    (http_port,), disk = free_ports(1), {"type": "fs", "base_path": launcher.new_folder()}
    command = [sys.executable, "-m", "lmcache.v1.multiprocess.http_server", "--host=127.0.0.1"]
    command += [f"--http-port={http_port}", f"--chunk-size={BLOCK}", "--l1-size-gb=1", "--no-l1-use-lazy"]
    command += ["--eviction-policy=LRU", f"--l2-adapter={json.dumps(disk)}", "--disable-observability"]
    command += ["--supported-transfer-mode=auto"]
    cache = launcher.start("lmcache", command, variables)
    connector = {
        "kv_connector": "LMCacheMPConnector",
        "kv_connector_module_path": "lmcache.integration.vllm.lmcache_mp_connector",
        "kv_role": "kv_both",
        "kv_connector_extra_config": {
            "lmcache.mp.host": "tcp://127.0.0.1",
            "lmcache.mp.port": int(cache.url.rpartition(":")[2]),
        },
    }
    flags = [*launcher.settings.scheduler_flags(), f"--kv-transfer-config={json.dumps(connector)}"]
    replicas = [launcher.vllm(f"replica{core}", [core], flags, **variables) for core in launcher.setup.cores]
    return launcher.router(replicas, ["--worker-urls", *(replica.url for replica in replicas)])


AGENT_SYSTEMS: Systems = {
    "baton": _baton,
    "baton-unsplit": partial(_baton, flags=["--context=0", "--generation=2"]),
    "baton-no-tiers": partial(_baton, disk=False),
    "vllm": SYSTEMS["vllm"],
    "replicas": SYSTEMS["replicas"],
    "lmcache": _replicas_with_lmcache,
}
