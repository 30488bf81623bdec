"""The tables of statuses, against what a real scheduler does with any mix of commands."""

import itertools
import random
from collections import Counter

import pytest

from baton.engine.jobs import choices, generation
from baton.engine.jobs.statuses import TRANSITIONS, ChoiceStatus, JobStatus, QueueStatus, transition
from tests.support.made_up_model import continuation
from tests.support.step_bench import Bench, log_of

KINDS = (JobStatus, ChoiceStatus, QueueStatus)
MOVES = {(old, new) for old, after in TRANSITIONS.items() for new in after}


@pytest.mark.parametrize("kind", KINDS)
def test_a_move_outside_the_table_is_refused(kind):
    for old, new in itertools.product(kind, itertools.chain(*KINDS)):
        if (old, new) in MOVES:
            assert isinstance(transition(old, new), kind)
        else:
            with pytest.raises(RuntimeError, match=f"{old} cannot become {new}"):
                transition(old, new)


@pytest.mark.thorough
def test_random_commands_make_every_move_of_the_table(monkeypatch):
    made = set()
    for module in (choices, generation):
        monkeypatch.setattr(module, "transition", lambda old, new: made.add((old, new)) or transition(old, new))
    for mode in ("plain", "async"):
        run_random_commands(mode)
    assert made == MOVES


def run_random_commands(mode):
    """Also checks that each choice that was left alone gets its answer and ends once, and that nothing stays held."""
    rng, holder, bench = random.Random(mode), Bench(mode=mode), Bench(mode=mode, blocks=22, kv_ram=1 << 20)
    bench.model.read_polls, wanted = 2, {}

    def step(count):
        bench.step(count)
        while bench.handles:  # even before a job's other choices have run
            bench.obey(release=bench.handles.popitem()[0])

    for _ in range(100):
        prompt = rng.choices(range(1, 250), k=rng.choice((3, 60, 190)))
        count, n, hold = rng.choice((1, 70, 70)), rng.choice((1, 1, 3)), rng.random() < 0.3
        log, handle = log_of(prompt, count, n), b""
        if rng.random() < 0.4:
            holder.run(log_of(prompt, 1))
            handle = holder.pin(log)[1].opaque
        lease_seconds = rng.choice((100, 100, -1)) if handle else 100
        job = bench.submit(log, hold, handle, lease_seconds)
        if lease_seconds > 0:
            wanted |= {(job, choice): continuation(prompt, 1 if hold else count, choice) for choice in range(n)}
        if rng.random() < 0.4:
            stopped = rng.choice([job, *(each.baton.job_id for each in bench.scheduler.running[:1])])
            choice = rng.choice((None, 0, 1))
            bench.obey(stop={"job_id": stopped, "choice": choice})
            for index in range(3) if choice is None else [choice]:
                wanted.pop((stopped, index), None)
        step(rng.randrange(10))
    for _ in range(5000):
        step(bench.scheduler.has_unfinished_requests())

    assert {key: bench.tokens(*key) for key in wanted} == wanted
    outputs = itertools.chain(*bench.outputs.values())
    ends = Counter((each.job_id, each.choice) for each in outputs if each.HasField("timings"))
    assert {ends[key] for key in wanted} == {1}
    bench.assert_empty()
