"""The file that a sweep or a comparison writes, after every run."""

import platform
import re
from datetime import UTC, datetime
from importlib import metadata
from pathlib import Path

import msgspec

from baton.bench.calibration import Calibration
from baton.bench.errors import BenchError
from baton.bench.files import read_json
from baton.bench.goodput import Targets
from baton.bench.load import Run
from benchmarks.goodput.settings import Settings
from benchmarks.goodput.setup import Setup
from benchmarks.goodput.systems import VLLM_ROUTER_VERSION


def now() -> str:
    return datetime.now(UTC).isoformat(timespec="seconds")


class Measurement(msgspec.Struct):
    """All that was measured between one start of a system and its stop."""

    label: str
    system: str
    settings: Settings
    started: str = msgspec.field(default_factory=now)
    foreign_cpu_share: float | None = None
    # The host probe before each of its turns.
    probe_seconds: list[float] = []
    unloaded: list[Calibration] = []
    runs: list[Run] = []
    predicted_runs: list[Run] = []  # by the simulator, for Baton
    bursts: list[Run] = []
    error: str | None = None


class Results(msgspec.Struct):
    conditions: dict[str, str]
    targets: Targets
    measurements: list[Measurement] = []


def open_results(path: Path, setup: Setup, targets: Targets, append: bool) -> Results:
    results = Results(describe(setup), targets)
    if not (append and path.exists()):
        return results
    earlier = read_json(path, Results)
    if (earlier.conditions, earlier.targets) != (results.conditions, results.targets):
        raise BenchError(f"cannot append to {path}: it has another calibration or other conditions")
    return earlier


def describe(setup: Setup) -> dict[str, str]:
    cpuinfo = Path("/proc/cpuinfo").read_text()
    # A virtual machine gives CPUs of very different speeds one name.
    cpu = dict(re.findall(r"^(model name|cpu family|model)\s*: (.*)", cpuinfo, re.MULTILINE))
    engine = metadata.packages_distributions()["vllm"][0]
    return {
        "cpu": cpu.get("model name", platform.machine()),
        "family and model": f"{cpu.get('cpu family')}/{cpu.get('model')}",
        "instructions": next((each for each in ("amx_bf16", "avx512_bf16", "avx512f", "avx2") if each in cpuinfo), ""),
        "cores": str(len(setup.cores)),
        "model": setup.model,
        "dtype": setup.dtype,
        "max_model_len": str(setup.max_model_len),
        engine: metadata.version(engine),
        "vllm-router": VLLM_ROUTER_VERSION,
    }
