"""`baton update` on one real cluster of a tiny model, while clients keep asking."""

import asyncio
import contextlib
import shutil
import signal
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from harness.cluster import baton_up
from harness.programs import ENVIRONMENT, ProgramFailed, find, run
from tests.support.batches import batch_when, line, openai_of, results_of, submit
from tests.support.tiny_models import build_model

FLAGS = ("--served-model-name=chat", "--context=0", "--generation=1", "--dtype=float32", "--max-model-len=512")
FLAGS += ("--kv-cache-cap=64MB", "--admin-key=admin")
ADMIN = {"headers": {"authorization": "Bearer admin"}}
# `baton`, on a machine whose memory is used up while a file exists.
PROGRAM = """#!{python}
import os, sys
from baton.cli import machine, main
free_memory = machine.free_memory
machine.free_memory = lambda: 300 << 20 if os.path.exists({file!r}) else free_memory()
sys.exit(main.main())
"""


def write_version(folder, base, prefix, change=lambda weights: weights, name="lm_head.weight"):
    """Each version has other weights, and a chat template whose length shows in the reply."""
    shutil.copytree(base, folder, dirs_exist_ok=True)
    weights = load_file(base / "model.safetensors")
    weights[name] = np.ascontiguousarray(change(weights[name]))
    save_file(weights, folder / "model.safetensors", {"format": "pt"})
    (folder / "chat_template.jinja").write_text(prefix + "{{ messages[-1].content }}")
    return folder


def chat(opening: str) -> dict:
    messages = [{"role": "user", "content": opening}, {"role": "user", "content": "Go on"}]
    body = {"model": "chat", "messages": messages, "max_tokens": 24, "temperature": 0, "ignore_eos": True}
    return body | {"return_token_ids": True}


def ask(cluster, opening="Hello") -> tuple[str, int, tuple[int, ...]]:
    """The version, the length of its template's prefix, and its answer."""
    events = [each.data for each in cluster.events(chat(opening)) if each.data]
    tokens = tuple(token for event in events for token in event["choices"][0].get("token_ids") or ())
    return events[-1]["system_fingerprint"][-8:], len(events[0]["prompt_token_ids"]) - len("Go on"), tokens


def embed(cluster, _="") -> float:
    """The first number of an embedding."""
    reply = cluster.http.post("/v1/embeddings", json={"model": "embedder", "input": "Hello"})
    return round(reply.raise_for_status().json()["data"][0]["embedding"][0], 4)


async def batch_through(cluster, change) -> set:
    """Makes the change once a batch is under way, and returns its distinct answers in the form of `ask`."""
    path = "/v1/chat/completions"
    async with openai_of(cluster.url, "admin") as client:
        batch = await submit(client, [line(n, path, **chat(str(n))) for n in range(200)], path)
        await batch_when(client, batch, lambda batch: batch.request_counts.completed >= 20, 120)
        await asyncio.to_thread(change)
        outputs, errors = await results_of(client, await batch_when(client, batch, seconds=120))
    assert not errors
    return {
        (
            each["system_fingerprint"][-8:],
            len(each["prompt_token_ids"]) - len("Go on"),
            (*each["choices"][0]["token_ids"],),
        )
        for each in (output["response"]["body"] for output in outputs.values())
    }


@contextlib.contextmanager
def under_load(cluster, ask=ask):
    """Yields every distinct answer. A request that fails fails the block."""
    answers, stop = set(), threading.Event()

    def keep_asking():
        while not stop.wait(0.05):
            answers.add(ask(cluster, str(len(answers))))

    with ThreadPoolExecutor() as pool:
        client = pool.submit(keep_asking)
        try:
            yield answers
        finally:
            stop.set()
        client.result()


def test_a_model_changes_while_it_serves(tmp_path):
    base = build_model("dense", tmp_path / "base")
    first = write_version(tmp_path / "first", base, "A")
    second = write_version(tmp_path / "second", base, "BB", lambda weights: weights[::-1])
    no_numbers = write_version(tmp_path / "no-numbers", base, "A", lambda weights: weights * np.nan)
    (cut_short := write_version(tmp_path / "cut-short", base, "A") / "model.safetensors").write_bytes(
        (base / "model.safetensors").read_bytes()[:-100]
    )
    program, no_room, data = tmp_path / "baton", tmp_path / "no-room", tmp_path / "data"
    program.write_text(PROGRAM.format(python=sys.executable, file=str(no_room)))
    program.chmod(0o755)

    with baton_up(tmp_path, first, *FLAGS, program=program, data_dir=data, http=ADMIN) as cluster:

        def baton(*arguments):
            return run("baton", *arguments, f"--url={cluster.url}")

        def interrupt_update(source, interrupt) -> int:
            command = [find("baton"), "update", "chat", source, f"--url={cluster.url}"]
            with subprocess.Popen(command, env=ENVIRONMENT, stdout=subprocess.PIPE, text=True) as update:
                assert update.stdout.readline().startswith("Starting")
                interrupt(update)
                return update.wait(30)

        old = ask(cluster)
        with under_load(cluster) as answers:
            for source, cause in (
                (tmp_path, "no config.json"),
                (cut_short.parent, "model.safetensors"),
                (no_numbers, "not numbers"),
            ):
                with pytest.raises(ProgramFailed, match=cause):
                    baton("update", "chat", source)
            assert interrupt_update(second, lambda update: update.send_signal(signal.SIGINT)) == 130
        assert answers == {old}

        with under_load(cluster) as answers:
            baton("update", "chat", second, "--canary=50")
            (new,) = {ask(cluster, str(number)) for number in range(12)} - {old}
            assert (old[1], new[1], old[2] != new[2]) == (1, 2, True)
            status = baton("status")
            assert old[0] in status and new[0] in status and "50%" in status
            assert asyncio.run(batch_through(cluster, lambda: baton("update", "chat", "--promote"))) == {old, new}
            assert ask(cluster) == new

            no_room.touch()
            assert "makes way" in baton("update", "chat", "--undo")
            assert ask(cluster) == old
            no_room.unlink()
            assert '"committed"' in cluster.http.post("/admin/models/chat/update", json={"source": str(second)}).text
            again = ask(cluster)
        assert answers <= {old, new, again} and again[1:] == new[1:]

        (worker,) = (name for name, each in cluster.workers().items() if each["state"] == "ready")
        write_version(second, base, "CCC")
        cluster.signal(worker, signal.SIGKILL)
        found = ask(cluster)
        assert (found[0] not in (old[0], again[0]), found[1]) == (True, 3)
        assert "refused, as" not in cluster.server.log.read_text()
        assert interrupt_update(first, lambda update: cluster.server.process.kill()) == 1

    shutil.rmtree(first)
    negated = write_version(tmp_path / "negated", base, "A", np.negative, "model.norm.weight")
    embedder = f"{base} --served-model-name=embedder --runner=pooling --dtype=float32 --max-model-len=512"
    with baton_up(tmp_path, first, *FLAGS, "--add-model", embedder, data_dir=data) as cluster:
        assert ask(cluster) == found
        before = embed(cluster)
        with under_load(cluster, embed) as answers:
            run("baton", "update", "embedder", negated, f"--url={cluster.url}")
        assert embed(cluster) == -before != before
        assert answers <= {before, -before}
