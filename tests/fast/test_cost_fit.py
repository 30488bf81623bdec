"""How a worker learns its costs, and follows a sudden change in its speed."""

import random
from dataclasses import astuple

import pytest

from baton.scheduling.cost import CostModel
from baton.scheduling.deadlines import prefill_budget
from baton.scheduling.fit import CostFit, StepWork

TRUE = CostModel(step=0.035, prefill_token=2e-3, decode_stream=2e-3)
DECODING = StepWork(streams=8, context_tokens=800)
GAP_TARGET = 0.3


@pytest.fixture
def fit():
    fit = CostFit()
    for work in [StepWork(tokens, 0, streams, 0) for tokens in (0, 32, 256) for streams in (1, 4, 16)] * 8:
        fit.add_step(work, work.seconds(TRUE))
    fit.refit()
    return fit


def next_chunk(cost):
    return cost.chunk_tokens(prefill_budget(cost, GAP_TARGET, 0.1, DECODING.streams, DECODING.context_tokens), 0)


def run_steps(fit, count, slowdown):
    for _ in range(count):
        fit.add_step(DECODING, slowdown * DECODING.seconds(TRUE))


def test_a_worker_that_is_slowed_keeps_its_gap_target_within_a_few_steps(fit):
    def gap(cost):
        return 2.5 * (DECODING.seconds(TRUE) + TRUE.prefill_seconds(next_chunk(cost)))

    run_steps(fit, 4, slowdown=2.5)
    assert gap(fit.at_present) < GAP_TARGET < gap(fit.model)


def test_one_stalled_step_is_soon_forgotten(fit):
    run_steps(fit, 1, slowdown=1000)
    assert next_chunk(fit.at_present) > next_chunk(TRUE) / 2
    run_steps(fit, 15, slowdown=1)
    assert next_chunk(fit.at_present) == pytest.approx(next_chunk(TRUE), abs=1)


def test_a_run_of_fast_steps_does_not_lengthen_chunks(fit):
    run_steps(fit, 20, slowdown=0.5)
    assert fit.at_present == fit.model


def test_steps_with_adapters_have_their_own_cost_and_leave_the_rest_alone(fit):
    dearer = CostModel(step=0.1, prefill_token=5e-3, decode_stream=5e-3)
    for work in [StepWork(tokens, 0, 4, 0, has_adapter=True) for tokens in (0, 32, 256)] * 20:
        fit.add_step(work, work.seconds(dearer))
        fit.refit()
    assert astuple(fit.at_present) == pytest.approx(astuple(TRUE), abs=1e-6)
    fit.runs_adapters = True
    assert astuple(fit.at_present) == pytest.approx(astuple(dearer), abs=1e-6)


def test_a_transfer_moves_the_model_only_as_far_as_it_proves_it_wrong(fit):
    fit.add_transfer(1000, 0.010, 0.011)
    for _ in range(100):  # short reads, seen only at the end of a long step
        fit.add_transfer(10, 0.0, 0.05)
    assert fit.model.transfer_token == pytest.approx(1e-5)
    for least, most, expected in ((0.03, 0.08, 3e-5), (0.0, 0.002, 2e-6)):
        for _ in range(200):
            fit.add_transfer(1000, least, most)
        assert fit.model.transfer_token == pytest.approx(expected, rel=0.01)


@pytest.mark.parametrize("noise", [0.02, 0.2])
def test_a_worker_learns_how_far_its_steps_miss_their_predicted_time(fit, noise):
    rng, work = random.Random(0), StepWork(128, 0, 4, 0)
    for _ in range(300):
        fit.add_step(work, rng.gauss(1, noise) * work.seconds(TRUE))
    assert fit.noise == pytest.approx(noise, rel=0.3)
