"""The four stages. Each reads what the earlier ones left in the results folder."""

from collections.abc import Mapping, Sequence
from pathlib import Path

import msgspec

from baton.bench.calibration import Calibration
from baton.bench.errors import BenchError
from baton.bench.files import read_json, write_json
from baton.bench.goodput import Targets
from baton.bench.plot import plot
from benchmarks.goodput.measure import Contest, calibrate_on_plain_vllm
from benchmarks.goodput.plan import Entry, Plan
from benchmarks.goodput.report import comparison_report, summaries, sweep_report
from benchmarks.goodput.results import Measurement, Results, describe, open_results
from benchmarks.goodput.settings import Settings
from benchmarks.goodput.setup import Setup
from benchmarks.goodput.sweep import choose_settings
from benchmarks.goodput.systems import PEERS


class Folder:
    def __init__(self, path: Path) -> None:
        self.calibration = path / "calibration.json"
        self.sweep = path / "sweep.json"
        self.settings = path / "settings.json"
        self.comparison = path / "comparison.json"
        self.report = path / "report.md"
        self.plot = path / "goodput.png"


class Conditions(msgspec.Struct):
    """Kept in the calibration file, beside the fields that `baton bench` reads."""

    conditions: dict[str, str]


def calibrate(folder: Folder, setup: Setup) -> None:
    calibration = calibrate_on_plain_vllm(setup)
    write_json(folder.calibration, msgspec.structs.asdict(calibration) | {"conditions": describe(setup)})
    print(*calibration.points, sep="\n")


def sweep(folder: Folder, setup: Setup, entries: Sequence[Entry], plan: Plan, append: bool) -> None:
    results = open_results(folder.sweep, setup, read_targets(folder, setup), append)
    _measure_each(results, folder.sweep, setup, entries, plan, chosen={})
    write_json(folder.settings, choose_settings(results))
    print(sweep_report(results))


def compare(folder: Folder, setup: Setup, entries: Sequence[Entry], plan: Plan, append: bool) -> None:
    chosen = read_json(folder.settings, dict[str, Settings])
    for entry in entries:
        if entry.system in PEERS and entry.settings is None and entry.system not in chosen:
            raise BenchError(f"{entry.system} has not been swept; sweep it, or name its settings")
    # They differ in the connector alone.
    chosen.setdefault("pd-shipped", chosen.get("pd-fixed", Settings()))
    results = open_results(folder.comparison, setup, read_targets(folder, setup), append)
    _measure_each(results, folder.comparison, setup, entries, plan, chosen)


def report(folder: Folder) -> None:
    results = read_json(folder.comparison, Results)
    text = comparison_report(results)
    if folder.sweep.exists():
        text += "\n" + sweep_report(read_json(folder.sweep, Results))
    folder.report.write_text(text)
    if workloads := summaries(results):
        plot(folder.plot, workloads, results.targets.good_share)
    print(text)


def read_targets(folder: Folder, setup: Setup) -> Targets:
    calibrated, current = read_json(folder.calibration, Conditions).conditions, describe(setup)
    if changed := [name for name in current if calibrated.get(name) != current[name]]:
        raise BenchError(f"{folder.calibration} is of another {', '.join(changed)}; run the calibrate and sweep stages")
    return Targets(read_json(folder.calibration, Calibration))


def _measure_each(
    results: Results, path: Path, setup: Setup, entries: Sequence[Entry], plan: Plan, chosen: Mapping[str, Settings]
) -> None:
    contest = Contest(plan, setup, results.targets, save=lambda: write_json(path, results))
    for start in range(0, len(entries), plan.together):
        group = [
            Measurement(entry.label, entry.system, entry.settings or chosen.get(entry.system, Settings()))
            for entry in entries[start : start + plan.together]
        ]
        results.measurements += group
        contest.run(group)
