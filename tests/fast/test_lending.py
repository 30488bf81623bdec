import os
import random
from types import SimpleNamespace

import pytest
import torch

from baton.engine.platform import core_table, cpu_kernels, lending
from baton.engine.platform.core_table import CoreTable
from baton.engine.platform.cpu_kernels import choose_matmul
from baton.engine.stepping.step_clock import StepClock
from baton.scheduling.borrowing import BorrowingGain
from baton.scheduling.cost import CostModel
from baton.scheduling.fit import CostFit, StepWork

PREFILL, DECODE = StepWork(prefill_tokens=200), StepWork(streams=1)


@pytest.fixture
def clock(monkeypatch):
    clock = SimpleNamespace(now=100.0)
    clock.monotonic = lambda: clock.now
    clock.sleep = lambda seconds: setattr(clock, "now", clock.now + seconds)
    monkeypatch.setattr(core_table, "time", clock)
    return clock


@pytest.fixture
def engines(tmp_path, clock):
    tables = [CoreTable(str(tmp_path / "cores"), [core]) for core in (0, 1)]
    clock.sleep(0.01)
    return tables


def test_only_the_core_of_an_idle_engine_is_offered(engines, clock):
    first, second = engines
    assert (first.idle_cores(), second.idle_cores()) == ([1], [0])
    second.keep_own(1.0)
    assert first.idle_cores() == []
    clock.sleep(1.1)  # it has died in its step
    assert first.idle_cores() == [1]
    first.borrow([1], 1.0)
    assert first.idle_cores() == []
    first.give_back([1])
    assert first.idle_cores() == [1]


def test_a_core_that_no_engine_has_is_not_offered(tmp_path, clock):
    assert os.cpu_count() > 1
    assert CoreTable(str(tmp_path / "cores"), [0]).idle_cores() == []


@pytest.mark.parametrize(("lent", "waited"), [(0.0, 0.0), (0.3, 0.3), (3600.0, 0.7)])
def test_an_owner_waits_for_the_borrowers_step_but_not_for_a_frozen_one(engines, clock, lent, waited):
    borrower, owner = engines
    borrower.borrow([1], lent)
    began = clock.now
    owner.wait_for_own(0.7)
    assert clock.now - began == pytest.approx(waited, abs=0.002)


def test_a_table_from_before_a_reboot_makes_no_owner_wait(engines, clock, tmp_path):
    engines[0].borrow([1], 1.0)
    clock.now = 5.0
    CoreTable(str(tmp_path / "cores"), [1]).wait_for_own(0.7)
    assert clock.now == 5.0


def test_a_step_that_encodes_an_image_keeps_to_its_own_cores(engines, clock, tmp_path, monkeypatch):
    placements, steps, neighbour = [], StepClock(), engines[1]
    monkeypatch.setattr(lending, "_run_on", lambda cores, threads: placements.append(cores))
    monkeypatch.setattr(os, "sched_getaffinity", lambda pid: {0})
    steps.lending = lending.CoreLending(str(tmp_path / "cores"), CostFit(CostModel(step=0.01, prefill_token=0.001)))
    steps.begin(steps.now(), PREFILL)
    steps.end()

    steps.begin(steps.now(), PREFILL, encodes_media=True)
    clock.sleep(0.5)

    assert (placements, neighbour.idle_cores()) == ([{0, 1}, {0}], [])
    assert steps.end()[0] is None  # its time says nothing about the cost of tokens


def test_an_engine_offers_its_cores_as_soon_as_its_work_has_ended(engines, clock, tmp_path, monkeypatch):
    steps, neighbour = StepClock(), engines[1]
    monkeypatch.setattr(lending, "_run_on", lambda cores, threads: None)
    monkeypatch.setattr(os, "sched_getaffinity", lambda pid: {0})
    steps.lending = lending.CoreLending(str(tmp_path / "cores"), CostFit(CostModel(step=0.01, prefill_token=0.001)))
    steps.begin(steps.now(), DECODE)
    steps.end()
    clock.sleep(0.001)
    assert neighbour.idle_cores() == []
    steps.rest()
    clock.sleep(0.001)
    assert neighbour.idle_cores() == [0]


@pytest.mark.parametrize(("work", "cores"), [(PREFILL, []), (DECODE, [{0, 1}])])
def test_flex_work_borrows_cores_only_to_decode(engines, tmp_path, monkeypatch, work, cores):
    placements, steps = [], StepClock()
    monkeypatch.setattr(lending, "_run_on", lambda cores, threads: placements.append(cores))
    monkeypatch.setattr(os, "sched_getaffinity", lambda pid: {0})
    steps.lending = lending.CoreLending(str(tmp_path / "cores"), CostFit(CostModel(step=0.01, prefill_token=0.001)))
    steps.begin(steps.now(), work, has_flex=True)
    assert placements == cores


def share_borrowed(gain, work, ratio, rng, steps=1000):
    count = 0
    for _ in range(steps):
        count += (borrowed := gain.should_borrow(work, 1))
        gain.add_step(work, 1, (ratio if borrowed else 1.0) * rng.uniform(0.9, 1.1), borrowed=borrowed)
    return count / steps


@pytest.mark.parametrize("seed", range(5))
def test_each_size_of_step_borrows_only_while_that_gains(seed):
    gain, rng = BorrowingGain(), random.Random(seed)
    assert share_borrowed(gain, PREFILL, 0.6, rng) > 0.97
    assert share_borrowed(gain, DECODE, 1.6, rng) < 0.03
    assert share_borrowed(gain, PREFILL, 1.6, rng) < 0.03
    assert share_borrowed(gain, DECODE, 0.6, rng) > 0.85


def test_a_stalled_first_try_does_not_end_borrowing_for_long():
    gain, rng = BorrowingGain(), random.Random(0)
    assert share_borrowed(gain, PREFILL, 10.0, rng, steps=1) == 1
    assert share_borrowed(gain, PREFILL, 0.6, rng, steps=100) > 0.5


@pytest.mark.parametrize("saved_in", [torch.bfloat16, torch.float16, torch.float32])
@pytest.mark.parametrize("scale", [1e-7, 0.05, 1e6])
@pytest.mark.parametrize("more_threads", [0, 1])
@pytest.mark.parametrize("rows", [(), (1,), (2, 3)])
def test_a_matmul_is_exact_to_float32_whatever_the_weights_and_threads(saved_in, scale, more_threads, rows):
    torch.manual_seed(0)
    weight = (torch.randn(96, 64).to(saved_in).float() * 2.0 ** round(torch.tensor(scale).log2().item())).contiguous()
    x, bias, threads = torch.randn(*rows, 64), torch.randn(96) * scale, torch.get_num_threads()
    layer = torch.nn.Module()
    layer.weight = torch.nn.Parameter(weight.clone(), requires_grad=False)
    choose_matmul(layer, remove_weight=True)
    torch._C.set_num_threads(threads + more_threads)
    try:
        result = layer.cpu_linear(x, layer.weight, bias)
    finally:
        torch._C.set_num_threads(threads)
    expected = torch.nn.functional.linear(x.double(), weight.double(), bias.double())
    assert result.shape == expected.shape
    assert (result - expected).abs().max() < 1e-6 * expected.abs().max()


@pytest.mark.parametrize("rows", [(), (1,), (1, 1), (5,), (2, 3)])
def test_no_kernel_is_shared_between_two_thread_counts(rows, monkeypatch):
    """vLLM finds a oneDNN kernel by the rows and the stride that its input has once it is a matrix."""
    keys = set()

    def linear(x, weight, bias):
        matrix = x.reshape(-1, 64)
        keys.add((len(matrix), matrix.stride(0)))
        return x

    monkeypatch.setattr(torch, "get_num_threads", iter([1, 1, 2, 3]).__next__)
    multiply = cpu_kernels._for_any_thread_count(linear)
    for _ in range(3):
        multiply(torch.zeros(*rows, 64), None, None)
    assert len(keys) == 3
