"""Baton's answers against those of a plain `vllm serve`, in float32."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from baton.scheduling.cache_shape import CPU_BLOCK_SIZE as BLOCK
from harness.cluster import MODEL
from harness.requests import NAMED_TOOL, PENALTIES, SEEDED, STORY, WEATHER, chat, complete, random_tokens, saying
from tests.support.answers import comparable, joined, plain
from tests.support.reference import vllm_serve

EOS = 2
SIZES = (1, *(blocks * BLOCK + extra for blocks in (1, 4) for extra in (-1, 0, 1)))
SCHEMA = {"type": "json_schema", "json_schema": {"name": "weather", "schema": WEATHER["function"]["parameters"]}}
CASES = {
    "greedy": complete(),
    "chat": chat("What is the capital of France?", max_tokens=30),
    "seeded": complete(**SEEDED),
    "seeded top-p and top-k": chat("Tell a story", **SEEDED, top_p=0.8, top_k=30, min_p=0.01),
    "penalties": complete("one one one one", **PENALTIES, max_tokens=20),
    "one token": complete(max_tokens=1),
    "two tokens": complete(max_tokens=2),
    "EOS first": complete(logit_bias={EOS: 100}),
    "min_tokens": complete(logit_bias={EOS: 100}, min_tokens=5),
    "ignore_eos": complete(logit_bias={EOS: 100}, ignore_eos=True, max_tokens=4),
    "stop string": complete("1, 2, 3, 4,", stop=[", 7"]),
    "stop string first": complete("A B C D E", stop=["F"]),
    "stop string kept": complete("1, 2, 3, 4,", stop=["6, 7"], include_stop_str_in_output=True),
    "stop token": complete("1, 2, 3, 4,", stop_token_ids=[28]),
    "bad words": chat("Say hello", bad_words=["Hello!", "Hi"]),
    "logprobs": complete(logprobs=3),
    "chat logprobs": chat("Hello", logprobs=True, top_logprobs=2),
    "echo": complete(echo=True, logprobs=1),
    "echo alone": complete(echo=True, logprobs=1, max_tokens=0),
    "JSON schema": chat("Weather in Oslo?", response_format=SCHEMA, max_tokens=40),
    "regex": complete(structured_outputs={"regex": "[a-z]{3}-[0-9]{4}-(yes|no)"}, **SEEDED, max_tokens=20),
    "named tool": chat("Weather in Oslo?", **NAMED_TOOL, max_tokens=40),
    "n": complete(n=3, **SEEDED, logprobs=1),
    "n with a long prompt": complete(random_tokens(200, 1), n=3, **SEEDED, **PENALTIES),
    "n of which some stop first": complete(n=6, **SEEDED, stop=[" there"]),
    "several prompts": complete([STORY, "The capital of Italy is", "def add(a, b):"], n=2, **SEEDED),
    "split characters": complete(**saying("🦄漢字é🌍")),
    "to the end of the window": complete(random_tokens(2044, 2), max_tokens=None, ignore_eos=True),
    **{f"{size} tokens": complete(random_tokens(size, size), logprobs=1) for size in SIZES},
}


@pytest.fixture(scope="module")
def vllm(tmp_path_factory, vllm_flags):
    with vllm_serve(tmp_path_factory.mktemp("vllm"), MODEL, *vllm_flags) as api:
        yield api


def whole(api, case):
    return api.post(CASES[case] | {"return_token_ids": True})


def streamed(api, case):
    return joined(api.events(CASES[case] | {"return_token_ids": True, "stream_options": {"include_usage": True}}))


def for_all_cases(ask):
    """At once, since a batch takes little longer than one request."""
    with ThreadPoolExecutor(len(CASES)) as pool:
        return dict(zip(CASES, pool.map(ask, CASES), strict=True))


@pytest.fixture(scope="module")
def expected(vllm):
    return for_all_cases(lambda case: comparable(whole(vllm, case).json()))


@pytest.fixture(scope="module")
def expected_streams(vllm):
    return for_all_cases(lambda case: comparable(streamed(vllm, case)))


@pytest.mark.parametrize("case", CASES)
def test_the_answer_across_a_hand_off_is_vllms(handing_off, expected, expected_streams, case):
    reply = whole(handing_off, case)
    assert plain(reply.json()) == expected[case]
    record = handing_off.record(reply)
    assert (record["placement"], record["recomputed_tokens"]) == ("disaggregated", 0)
    assert bool(record["transferred_tokens"]) == bool(record["generation_workers"])
    assert plain(streamed(handing_off, case)) == expected_streams[case]
    handing_off.wait_until_nothing_is_held(2)


def test_the_answers_under_the_default_placement_are_vllms(cluster, expected):
    assert for_all_cases(lambda case: plain(whole(cluster, case).json())) == expected
    cluster.wait_until_nothing_is_held(2)


def test_prompt_logprobs_are_vllms(handing_off, vllm):
    body = complete(random_tokens(300, 3), prompt_logprobs=1, n=2, **SEEDED)
    assert plain(handing_off.post(body).json()) == comparable(vllm.post(body).json())


def test_answers_do_not_depend_on_their_neighbours_or_on_chunking(handing_off, vllm):
    bodies = [complete(random_tokens(size, -size), **SEEDED, n=n) for size in (20, 140, 500) for n in (1, 3)]
    with ThreadPoolExecutor(len(bodies)) as pool:
        replies = list(pool.map(handing_off.post, bodies))
        references = list(pool.map(vllm.post, bodies))
    assert [plain(reply.json()) for reply in replies] == [comparable(reply.json()) for reply in references]


@pytest.mark.parametrize(
    ("path", "body"),
    [
        ("/tokenize", {"messages": chat("Hello")["messages"], "return_token_strs": True}),
        ("/detokenize", {"tokens": [1500, 1600]}),
        ("/v1/messages/count_tokens", {"model": MODEL, "messages": chat("Hello")["messages"]}),
        ("/v1/completions", complete(model="unknown")),
        ("/v1/completions", complete(max_tokens=5000)),
        ("/v1/chat/completions", chat("Hello", temperature=-1, stream=True)),
    ],
)
def test_other_routes_and_errors_are_vllms(shared_cluster, vllm, path, body):
    ours, theirs = (api.http.post(path, json=body) for api in (shared_cluster, vllm))
    assert (ours.status_code, ours.json()) == (theirs.status_code, theirs.json())
