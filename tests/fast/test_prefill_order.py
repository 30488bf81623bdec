import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from baton.scheduling.cost import MIN_CHUNK_TOKENS, CostModel
from baton.scheduling.step_plan import Prefill, allot, in_order

COST = CostModel(step=0.035, prefill_token=2e-3, prefill_attention=4e-7, decode_stream=2e-3)
seeded = settings(max_examples=60, derandomize=True, deadline=None, database=None)


def prefill(name: str, remaining: int, *, known: int = 0, waited: float = 0, priority: int = 0) -> Prefill[str]:
    return Prefill(name, priority, known, remaining, waited)


def order(*prefills: Prefill[str]) -> list[str]:
    return [entry.item for entry in in_order(prefills, COST)]


def test_least_remaining_work_goes_first() -> None:
    nearly_done = prefill("nearly done", 20, known=1180)

    assert order(prefill("long", 1200), prefill("short", 100), nearly_done) == ["nearly done", "short", "long"]


def test_a_long_prompt_within_its_target_does_not_hold_up_a_short_one() -> None:
    assert order(prefill("long", 400, known=800, waited=10), prefill("short", 100)) == ["short", "long"]


def test_a_turn_near_its_target_passes_only_prompts_that_have_time_to_spare() -> None:
    fresh, short = prefill("fresh", 100, known=512), prefill("short", 50)

    assert order(fresh, prefill("turn", 200, known=1000)) == ["fresh", "turn"]
    assert order(fresh, prefill("turn", 200, known=1000, waited=13), short) == ["short", "turn", "fresh"]
    assert order(fresh, prefill("turn", 200, known=1000, waited=13, priority=1)) == ["fresh", "turn"]


@seeded
@given(st.integers(1, 200_000))
def test_any_prompt_overtakes_new_ones_after_twelve_times_its_unloaded_time(tokens: int) -> None:
    waited = 12 * (COST.step + COST.prefill_seconds(tokens))

    assert order(prefill("new", 1), prefill("old", tokens, waited=waited)) == ["old", "new"]


def test_priority_outranks_length_and_age() -> None:
    assert order(prefill("old", 10, waited=1e6), prefill("urgent", 5000, priority=-1)) == ["urgent", "old"]


@seeded
@given(st.lists(st.tuples(st.integers(0, 4000), st.integers(1, 400)), min_size=1, max_size=6), st.floats(-0.1, 1))
def test_a_step_makes_progress_in_order_and_within_its_budget(sizes: list[tuple[int, int]], seconds: float) -> None:
    prefills = [Prefill(position, 0, known, remaining, 0) for position, (known, remaining) in enumerate(sizes)]

    allotted = allot(prefills, COST, seconds)

    assert [position for position, _ in allotted] == list(range(max(1, len(allotted))))
    assert all(tokens == sizes[position][1] for position, tokens in allotted[:-1])
    assert 0 < allotted[-1][1] <= sizes[len(allotted) - 1][1]
    spent = sum(COST.prefill_seconds(tokens, sizes[position][0]) for position, tokens in allotted)
    assert spent <= seconds + 1e-9 or (len(allotted) == 1 and allotted[0][1] <= MIN_CHUNK_TOKENS)


def test_a_chunk_fills_a_short_step_but_never_delays_a_first_token_by_a_long_one() -> None:
    prefills = [prefill("short", 30), prefill("long", 1200)]

    assert allot(prefills, COST, 0.15) == [("short", 30), ("long", 44)]
    assert allot(prefills, COST, 0.6) == [("short", 30)]


@seeded
@given(st.floats(0.2, 5), st.integers(0, 10_000))
def test_a_chunk_is_the_most_tokens_that_fit(seconds: float, known: int) -> None:
    tokens = COST.chunk_tokens(seconds, known)

    assert COST.prefill_seconds(tokens, known) - 1e-9 <= seconds < COST.prefill_seconds(tokens + 1, known) + 1e-9


@pytest.mark.parametrize(("decoding", "prefill_seconds"), [(0.1, 0.45), (0.3, 0.4), (0.6, 0.15), (0.75, 0)])
def test_streams_leave_prefill_a_share_of_the_gap_target_up_to_a_ceiling(decoding: float, prefill_seconds: float):
    assert CostModel(step=decoding).prefill_budget(1.0, streams=1, context_tokens=0) == pytest.approx(prefill_seconds)
