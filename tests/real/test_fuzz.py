"""No request can kill an engine."""

import json
import random
from concurrent.futures import ThreadPoolExecutor

import grpc
import pytest

from baton.client import Client
from baton.v1.inference_pb2 import Sampling
from harness.cluster import MODEL, baton_up
from harness.requests import chat, complete
from tests.support.second_router import router_that_hands_off
from tests.support.tiny_models import build_chat_model

NUMBERS = [0, -1, 1, 2, 0.5, 1e-45, 1e-9, 1e38, 1e308, -1e308, 2**31, 2**63, 2**64, -(2**63) - 1, 10**30, float("nan")]
TOKENS = [[], [0], [-1], [49151], [49152], [2**31], [2**70], [[]], [[1], []], [1.5]]
TEXTS = ["", " ", "\x00", "\ud800", "\U0010ffff", "a" * 300, "{{", "../x", "\r\nSET a b"]
GRAMMARS = [
    *({"regex": each} for each in ("", "((", "[", "(?=a)b", "a{99999999999}", r"(a)\1", "[^\\s\\S]", "\x00")),
    *({"grammar": each} for each in ("", "root ::= missing", "root ::= root", 'root ::= ""', "start: x")),
    *({"json": each} for each in ("{", {}, False, {"type": "no"}, {"$ref": "#"}, {"enum": []}, {"$ref": "#/none"})),
    {"json": {"type": "integer", "minimum": 5, "maximum": 1}},
    {"json": {"type": "string", "pattern": "(("}},
    {"choice": []},
    {"choice": [""]},
    {"structural_tag": "{}"},
    {"json_object": False},
    {},
]
NUMERIC_FIELDS = (
    "temperature top_p top_k min_p seed n min_tokens presence_penalty frequency_penalty repetition_penalty logprobs "
    "top_logprobs prompt_logprobs priority truncate_prompt_tokens length_penalty thinking_token_budget stream_interval"
)
VALUES = {
    **dict.fromkeys(NUMERIC_FIELDS.split(), NUMBERS),
    **dict.fromkeys(["stop_token_ids", "allowed_token_ids", "logprob_token_ids"], TOKENS),
    **dict.fromkeys(["cache_salt", "stop", "request_id", "user", "suffix", "chat_template"], TEXTS),
    **dict.fromkeys(["echo", "use_beam_search", "ignore_eos", "stream", "return_tokens_as_token_ids"], (True,)),
    "max_tokens": [0, -1, 2**63, 10**30],
    "prompt": TEXTS + TOKENS,
    "messages": [[], [{}], *([{"role": "user", "content": text}] for text in TEXTS)],
    "bad_words": [[text] for text in TEXTS],
    "logit_bias": [{token: bias} for token in ("0", "-1", "49152", "x", str(2**70)) for bias in (1e308, -100)],
    "structured_outputs": GRAMMARS,
    "repetition_detection": [{"max_pattern_size": size, "min_count": 2} for size in (1, -1, 2**62, 2**70)],
    "vllm_xargs": [{"a": 2**70}, {"baton_earlier_tokens": [1]}, {"a": "b"}],
}
BASES = {
    "/v1/completions": complete("Hi", max_tokens=3, temperature=1),
    "/v1/chat/completions": chat("Hi", max_tokens=3, temperature=1),
    "/v1/messages": chat("Hi", max_tokens=3, model=MODEL),
    "/v1/responses": {"input": "Hi", "max_output_tokens": 3},
}


@pytest.fixture(scope="module")
def flags(tmp_path_factory):
    model = f"--model={build_chat_model(tmp_path_factory.mktemp('model'))}", f"--served-model-name={MODEL}"
    return *model, "--dtype=float32", "--max-model-len=2048", "--enable-auto-tool-choice", "--tool-call-parser=hermes"


@pytest.fixture(scope="module")
def cluster(tmp_path_factory, flags):
    folder = tmp_path_factory.mktemp("fuzz")
    with baton_up(folder, "--kv-cache-cap=64MB", f"--kv-disk={folder / 'kv'}", *flags) as cluster:
        yield cluster


@pytest.fixture(scope="module")
def handing_off(cluster, flags):
    with router_that_hands_off(cluster, *flags) as handing_off:
        yield handing_off


def changes():
    """Each value alone, then in seeded combinations."""
    singles, rng = [{name: value} for name, values in VALUES.items() for value in values], random.Random(0)
    return singles + [rng.choice(singles) | rng.choice(singles) | rng.choice(singles) for _ in range(150)]


def test_odd_requests_get_no_5xx_and_leave_every_worker_alive(cluster, handing_off):
    def over_http(router, path, change):
        body = json.dumps(BASES[path] | change)
        reply = router.http.post(path, content=body, headers={"content-type": "application/json"})
        failed = reply.status_code >= 500 or '"code":5' in reply.text.replace(" ", "")
        return failed and (path, change, reply.text[:200])

    def over_grpc(change):
        typed = {name: value for name, value in change.items() if isinstance(value, int | float)}
        try:
            Sampling(**typed)
        except (ValueError, TypeError):
            typed = {}
        try:
            client.complete("Hi", **{"max_tokens": 3} | (typed or {"extra_json": json.dumps(change)}))
        except grpc.RpcError as error:
            return error.code() != grpc.StatusCode.INVALID_ARGUMENT and ("gRPC", change, error.details())

    pids, rng = {worker["pid"] for worker in cluster.workers().values()}, random.Random(1)
    with Client(cluster.grpc_address) as client, ThreadPoolExecutor(16) as pool:
        calls = [pool.submit(over_http, handing_off, "/v1/completions", change) for change in changes()]
        calls += [pool.submit(over_http, cluster, rng.choice(list(BASES)[1:]), change) for change in changes()]
        calls += [pool.submit(over_grpc, change) for change in rng.sample(changes(), 200)]
    assert [call.result() for call in calls if call.result()] == []
    assert {worker["pid"] for worker in cluster.workers().values() if worker["state"] == "ready"} == pids
    cluster.wait_until_nothing_is_held()
