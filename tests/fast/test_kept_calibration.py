"""A calibration is kept for the next start, and is never used when it is stale or damaged."""

from types import SimpleNamespace

import pytest

from baton.engine.stepping import calibration
from baton.engine.stepping.kept_steps import KeptSteps
from baton.scheduling.fit import CostFit, StepWork


@pytest.fixture
def start(tmp_path, monkeypatch):
    """Returns the cost model of an engine that has started, and how many steps that took."""

    def start(speed=1.0, key="model", folder=tmp_path):
        scheduler = SimpleNamespace(fit=CostFit(), max_num_active_reqs=8, max_model_len=4096, make_stats=dict)
        scheduler.scheduler_config, steps = SimpleNamespace(max_num_batched_tokens=2048), []

        def run(core, streams, prompt_tokens, output_tokens, **options):
            prefill = StepWork(streams * prompt_tokens, prompt_tokens**2 / 2)
            for work in (prefill, *[StepWork(streams=streams, context_tokens=9)] * (output_tokens - 1)):
                steps.append((0.02 + 0.001 * work.prefill_tokens + 0.002 * work.streams) / speed)
                scheduler.fit.add_step(work, steps[-1])
            return steps[-1]

        monkeypatch.setattr(calibration, "_run", run)
        core = SimpleNamespace(scheduler=scheduler, reset_prefix_cache=dict, gather=lambda own: [own])
        calibration._calibrate_generator(core, KeptSteps(str(folder), key))
        return scheduler.fit.model, len(steps)

    return start


def test_the_next_start_has_the_same_costs_from_fewer_steps(start):
    (measured, all_steps), (kept, steps) = start(), start(speed=1.1)
    assert kept == measured
    assert steps < all_steps / 2
    assert start(key="another model")[1] == all_steps


@pytest.mark.parametrize("speed", [0.5, 2])
def test_an_engine_of_another_speed_calibrates_anew(start, speed):
    measured, _ = start()
    assert start(speed)[0].step == pytest.approx(measured.step / speed)


@pytest.mark.parametrize(
    "damage",
    [
        lambda data: b"",
        lambda data: data[:99],
        lambda data: b"\xff" + data,
        lambda data: data.replace(b":32,", b":92,"),
    ],
)
def test_a_damaged_file_is_replaced(start, tmp_path, damage):
    first, (file,) = start(), tmp_path.iterdir()
    file.write_bytes(damage(whole := file.read_bytes()))
    assert start() == first
    assert file.read_bytes() == whole


def test_a_folder_that_cannot_be_written_does_not_stop_the_start(start, tmp_path):
    (tmp_path / "file").touch()
    assert start(folder=tmp_path / "file") == start(folder=tmp_path / "file")
