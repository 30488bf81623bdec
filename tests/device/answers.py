"""Gets answers from a cluster while it hands off, loses a worker and drains one."""

import contextlib
import random
import signal
import time
import uuid
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import psutil

from harness.cluster import Cluster
from harness.requests import PENALTIES, SEEDED, WEATHER
from tests.support.answers import joined

_DIGITS = {"structured_outputs": {"regex": "([0-9]{3}-){40}"}}


@dataclass
class Answer:
    name: str
    body: dict
    choices: dict
    record: dict


def prompt(length: int, period: int | None = None) -> list[int]:
    """Tokens that every vocabulary has. One that repeats gives n-gram speculation something to propose."""
    tokens = random.Random(length).choices(range(40, 250), k=period or length)
    return (tokens * length)[:length]


def request(tokens: list[int], max_tokens: int = 6, **fields) -> dict:
    plain = {"temperature": 0, "logprobs": 1, "return_token_ids": True, "return_tokens_as_token_ids": True}
    ending = {} if "structured_outputs" in fields else {"ignore_eos": True}
    return {"prompt": tokens, "max_tokens": max_tokens} | plain | ending | fields


def short_requests(block: int) -> dict[str, dict]:
    return {
        "greedy": request(prompt(20)),
        "repeating": request(prompt(60, period=5), 12),
        "seeded": request(prompt(21, period=3), 12, **SEEDED, top_p=0.9, top_k=50),
        "sampled from one token": request(prompt(26, period=2), 12, temperature=1.5, top_k=1),
        "penalties": request(prompt(22, period=2), 12, **PENALTIES),
        "regex": request(prompt(23), 10, **_DIGITS, **SEEDED),
        "JSON schema": request(prompt(24), 12, structured_outputs={"json": WEATHER["function"]["parameters"]}),
        "n": request(prompt(block + 30), **SEEDED, n=3),
        "prompt logprobs": request(prompt(25), echo=True),
        "one token": request(prompt(1)),
        **{f"{size} tokens": request(prompt(size)) for size in (block - 1, block, block + 1, 3 * block + 70)},
    }


def long_requests(block: int, tokens: int) -> dict[str, dict]:
    return {
        "greedy": request(prompt(2 * block - 5, period=7), tokens),
        "seeded with penalties": request(prompt(30, period=4), tokens, **SEEDED, **PENALTIES),
        "regex": request(prompt(31), tokens, **_DIGITS, **SEEDED),
        "n": request(prompt(block - 2), tokens, **SEEDED, n=2),
    }


def ask(cluster: Cluster, name: str, body: dict, **more) -> Answer:
    with cluster.stream(body | more) as (reply, events):
        return Answer(name, body, joined(list(events)), cluster.record(reply))


def together(cluster: Cluster, requests: dict[str, dict]) -> list[Answer]:
    """All at once, each in a cache of its own."""

    def ask_salted(name: str) -> Answer:
        return ask(cluster, f"{name} among others", requests[name], cache_salt=uuid.uuid4().hex)

    with ThreadPoolExecutor(len(requests)) as pool:
        return list(pool.map(ask_salted, requests))


def handed_off(cluster: Cluster, block: int) -> list[Answer]:
    requests = short_requests(block)
    alone = [ask(cluster, name, body) for name, body in requests.items()]
    again = [ask(cluster, f"{name} again", body) for name, body in requests.items() if len(body["prompt"]) >= block]
    return alone + again + together(cluster, requests)


def killed(cluster: Cluster, requests: dict[str, dict]) -> list[Answer]:
    return _disturbed(cluster, requests, lambda worker: cluster.signal(worker, signal.SIGKILL))


def drained(cluster: Cluster, requests: dict[str, dict]) -> list[Answer]:
    def drain(worker: str) -> None:
        cluster.signal(worker, signal.SIGTERM)
        cluster.wait_until(lambda: not cluster.workers()[worker]["reserved_streams"], "its streams have left", 30)

    return _disturbed(cluster, requests, drain)


def _disturbed(cluster: Cluster, requests: dict[str, dict], fault: Callable[[str], None]) -> list[Answer]:
    """The one generation worker or group runs only in short spells, so that the fault finds every stream under way."""
    cluster.wait_until_whole()
    *others, worker = (each for each in cluster.workers().values() if each["role"] == "generation")
    engines = [cluster.engine(each["id"]) for each in (*others, worker)]
    with contextlib.ExitStack() as stack:
        stack.callback(_signal, engines, signal.SIGCONT)
        _signal(engines, signal.SIGSTOP)
        salt = {"cache_salt": uuid.uuid4().hex}
        streams = [stack.enter_context(cluster.stream(body | salt)) for body in requests.values()]
        deadline = time.monotonic() + 120
        while any(
            cluster.record(reply)["output_tokens"] < 4 * body.get("n", 1)
            for (reply, _), body in zip(streams, requests.values(), strict=True)
        ):
            assert time.monotonic() < deadline, "the streams did not start"
            _signal(engines, signal.SIGCONT)
            time.sleep(worker["cost"]["step"])
            _signal(engines, signal.SIGSTOP)
        fault(worker["id"])
        _signal(engines, signal.SIGCONT)
        return [
            Answer(name, body, joined(list(events)), cluster.record(reply))
            for (name, body), (reply, events) in zip(requests.items(), streams, strict=True)
        ]


def _signal(engines: list[psutil.Process], number: int) -> None:
    for engine in engines:
        with contextlib.suppress(psutil.NoSuchProcess):
            engine.send_signal(number)
