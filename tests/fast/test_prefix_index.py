from collections import defaultdict

from hypothesis import given, settings
from hypothesis import strategies as st

from baton.scheduling.prefix_index import PrefixIndex

SLOTS = (0, 1, 2, 70, 999)
hashes = st.lists(st.integers(0, 5), max_size=8)
events = st.lists(st.tuples(st.sampled_from(["store", "store", "remove", "clear"]), st.sampled_from(SLOTS), hashes))


@settings(max_examples=80, derandomize=True, deadline=None, database=None)
@given(events, hashes)
def test_agrees_with_a_set_for_each_worker(events: list[tuple[str, int, list[int]]], prompt: list[int]) -> None:
    index, held = PrefixIndex(), defaultdict[int, set[int]](set)
    for kind, slot, blocks in events:
        if kind == "store":
            index.store(slot, blocks)
            held[slot].update(blocks)
        elif kind == "remove":
            index.remove(slot, blocks)
            held[slot].difference_update(blocks)
        else:
            index.clear(slot)
            held[slot].clear()
    depths = {slot: next((n for n, b in enumerate(prompt) if b not in held[slot]), len(prompt)) for slot in SLOTS}

    match = index.match(prompt)

    assert {slot: match.blocks(slot) for slot in SLOTS} == depths
    assert [depths[slot] for slot in match.best_slots(3, start=2)] == sorted(filter(None, depths.values()))[::-1][:3]
    assert len(index) == len(set().union(*held.values()))


def test_a_block_behind_an_evicted_one_is_no_hit() -> None:
    index = PrefixIndex()
    index.store(0, [1, 2, 3])
    index.store(1, [1, 2, 3])
    index.remove(0, [2])

    match = index.match([1, 2, 3])

    assert (match.blocks(0), match.blocks(1), match.blocks(2)) == (1, 3, 0)


def test_a_reused_slot_inherits_nothing() -> None:
    index = PrefixIndex()
    index.store(3, [1, 2])
    index.clear(3)
    index.store(3, [9])

    assert index.match([1, 2]).blocks(3) == 0
    assert len(index) == 1


def test_equal_holders_are_taken_in_turn_from_the_start() -> None:
    index = PrefixIndex()
    for slot in range(6):
        index.store(slot, [1])
    index.store(2, [2])

    assert index.match([1, 2]).best_slots(4, start=4) == [2, 4, 5, 0]
