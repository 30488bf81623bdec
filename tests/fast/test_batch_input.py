"""How a batch's input is read, ordered and fed to the router."""

import asyncio
import io
import itertools
import json
import os
import random
import tempfile
import tracemalloc

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from baton.common.errors import RequestError
from baton.router.batches.feeder import Feeder, Room
from baton.router.batches.input_file import InputFile
from baton.router.front.http.routes import uploads
from tests.support.batches import jsonl, line

TEXTS = st.text('ab"\\[]{}\n,é', max_size=6)
VALUES = st.recursive(
    TEXTS | st.integers(0, 9),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(TEXTS, inner, max_size=3),
    max_leaves=6,
)


def planned(prompts):
    """Returns the lines, and their prompts in the same order."""
    file = io.BytesIO(jsonl(line(number, prompt=prompt) for number, prompt in enumerate(prompts)))
    lines = InputFile(file, "/v1/completions", 1 << 20).plan(()).lines
    return lines, [prompts[each.number - 1] for each in lines]


def nested_prompts(seed):
    """A system prompt, a document and a question, in any order of lines."""
    rng = random.Random(seed)
    prompts = [
        system * 900 + document * 2000 + f"{n}"
        for system in "ST"
        for document in "abc"
        for n in range(rng.randint(1, 9))
    ]
    rng.shuffle(prompts)
    return prompts


@pytest.mark.parametrize("seed", range(5))
def test_lines_with_one_prefix_are_together_and_led_by_the_first(seed):
    lines, prompts = planned(nested_prompts(seed))
    assert [len(list(itertools.groupby(prompt[:length] for prompt in prompts))) for length in (1, 901)] == [2, 6]
    for place, each in enumerate(lines):
        shared = [len(os.path.commonprefix([prompts[place], earlier])) for earlier in prompts[:place]]  # noqa: RUF071
        assert each.leader == (lines[shared.index(max(shared))].number if any(shared) else None)


def test_short_lines_keep_their_order_and_wait_for_nothing():
    lines, prompts = planned(given := [f"Question {number}" for number in range(20)])
    assert (prompts, {each.leader for each in lines}) == (given, {None})


def test_planning_takes_a_small_part_of_the_files_size_in_memory():
    with tempfile.TemporaryFile() as file:
        file.writelines(jsonl([line(number, prompt=f"{number} " * 20_000)]) for number in range(100, 200))
        size = file.tell()
        file.seek(0)
        tracemalloc.start()
        try:
            assert InputFile(file, "/v1/completions", 1 << 20).plan(()).total == 100
            assert tracemalloc.get_traced_memory()[1] < size / 10
        finally:
            tracemalloc.stop()


@pytest.mark.parametrize("seed", range(10))
async def test_each_line_is_answered_once_and_after_its_leaders_prefill_through_failures(seed):
    rng, (lines, prompts) = random.Random(seed), planned(nested_prompts(seed))
    prompt_of = {each.number: prompt for each, prompt in zip(lines, prompts, strict=True)}
    answered, computing, computed = [], [], set()

    async def answer(attempt):
        prefix = prompt_of[attempt.line.number][:2900]
        if is_new := prefix not in computed:
            assert prefix not in computing
            computing.append(prefix)
        for state in ("queued", "prefilling"):
            attempt.on_state(state)
            await asyncio.sleep(rng.random() / 1000)
        if is_new:
            computing.remove(prefix)
        if (fate := rng.random()) < 0.2:
            return 0.0
        if fate > 0.4:  # or else it has failed for good
            computed.add(prefix)
            attempt.on_state("generating")
            await asyncio.sleep(0)
        answered.append(attempt.line.number)
        return None

    await Feeder(lines, answer, lambda: Room(None, 2, 10_000, 0)).run()
    assert sorted(answered) == sorted(prompt_of)


async def test_few_leaders_run_ahead_of_their_followers():
    lines, _ = planned([f"{number % 20:02}" * 1000 for number in range(60)])
    started = []

    async def answer(attempt):
        started.append(attempt)
        attempt.on_state("prefilling")
        await attempt.stop.wait()
        return 0.0

    for room, leaders in ((Room(None, 2, 100, 0), 2), (Room(None, 2, 13_000, 0), 5)):
        started.clear()
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(Feeder(lines, answer, lambda room=room: room).run(), 0.1)
        assert len(started) == leaders


@settings(max_examples=100, derandomize=True, deadline=None)
@given(
    st.lists(st.dictionaries(TEXTS, VALUES, max_size=3), min_size=1, max_size=4),
    st.sampled_from([None, 1]),
    st.integers(1, 9),
)
def test_a_message_batch_is_split_as_json_would_split_it(items, indent, read_bytes):
    body = json.dumps({"requests": items}, indent=indent).encode()
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(uploads, "_READ_BYTES", read_bytes)
        assert list(map(json.loads, uploads._items(io.BytesIO(body), 10_000))) == items
        for broken in (body[:-1], body[: len(body) // 2], body + b"}", body.replace(b"requests", b"request", 1)):
            with pytest.raises(RequestError, match="must be JSON"):
                list(uploads._items(io.BytesIO(broken), 10_000))


@pytest.mark.parametrize(
    ("body", "error"),
    [
        (b'{"requests": []}', "length >= 1"),
        (b'{"requests": [1]}', "Expected `object`"),
        (b'{"requests": [{"params": {}}]}', "requests.0: .*custom_id"),
        (b'{"requests": [{"custom_id": "a", "params": {"b": "%b"}}]}' % (b"c" * 2000), "over --max-body-size"),
        (b'{"requests": [' + b"[" * 2000, "over --max-body-size"),
    ],
    ids=range(5),
)
def test_a_bad_message_batch_is_refused(body, error):
    with pytest.raises(RequestError, match=error):
        uploads._write_lines(io.BytesIO(body), io.BytesIO(), 1000)
