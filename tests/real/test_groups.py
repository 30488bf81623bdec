"""Data-parallel groups of real engines give transformers' tokens, whatever happens to a rank."""

import contextlib
import itertools
import signal
import time
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

from baton.scheduling.cache_shape import CPU_BLOCK_SIZE as BLOCK
from harness.cluster import baton_up
from harness.programs import run
from tests.device.answers import Answer, ask, prompt, request, together
from tests.device.verdicts import not_handed_off, not_moved
from tests.support.adapters import make_adapter, merged_model
from tests.support.answers import joined
from tests.support.gpu_environments import AS_ON_GPUS, ON_V2
from tests.support.tiny_models import build_model

pytestmark = [pytest.mark.variant, pytest.mark.usefixtures("one_import_for_each_gpu_environment")]

COMMON = ("--dtype=float32", "--max-model-len=2048", "--max-num-seqs=16", "--kv-cache-cap=256MB")
RANKS = ("generation-0-dp0", "generation-0-dp1")
SEVERAL = {size: request(prompt(size), 12 + size % 7) for size in (1, 9, BLOCK, BLOCK + 1, 150, 700)}


@contextlib.contextmanager
def serving(kind, folder, *flags, env=AS_ON_GPUS):
    model = build_model(kind, folder / "model")
    with baton_up(folder, "--model", model, *COMMON, *flags, env=env) as cluster:
        cluster.model = model
        yield cluster


@pytest.fixture(scope="class")
def roles_of_two_shapes(tmp_path_factory):
    flags = "--context-args=-tp 2", "--generation-args=-dp 2", "--enable-expert-parallel", "--async-scheduling"
    with serving("experts", tmp_path_factory.mktemp("shapes"), *flags, "--disaggregate=always") as cluster:
        yield cluster


@pytest.fixture(scope="class")
def lone_group(tmp_path_factory):
    flags = "-dp=2", "--hang-seconds=3", "--sleep-idle-seconds=4", "--enable-lora", "--lora-target-modules=v_proj"
    with serving("experts", tmp_path_factory.mktemp("lone"), *flags) as cluster:
        yield cluster


def unlike_transformers(cluster, answers, adapters=()):
    """One pass over the prompt and the answer shows what transformers would have chosen at each position."""
    import torch

    model, wrong = merged_model(cluster.model, dict.fromkeys(adapters, 1)), []
    for answer in answers:
        given, choice = answer.body["prompt"], answer.choices[0]
        with torch.no_grad():
            logits = model(torch.tensor([given + choice["token_ids"]])).logits[0, len(given) - 1 : -1]
        logprobs, tokens = logits.log_softmax(-1).max(-1)
        ours = choice["token_ids"], choice["logprobs"]["token_logprobs"], len(choice["token_ids"])
        if ours != (tokens.tolist(), pytest.approx(logprobs.tolist(), abs=5e-3), answer.body["max_tokens"]):
            wrong.append(answer.name)
    return wrong


def disturbed(cluster, fault):
    """Answers to streams that are under way at the fault."""
    bodies = [request(prompt(40 + index), 240, cache_salt=str(time.time())) for index in range(6)]
    with contextlib.ExitStack() as stack:
        streams = [stack.enter_context(cluster.stream(body)) for body in bodies]
        beginnings = [list(itertools.islice(events, 3)) for _, events in streams]
        fault()
        return [
            Answer(f"stream {len(body['prompt'])}", body, joined([*beginning, *events]), cluster.record(reply))
            for body, beginning, (reply, events) in zip(bodies, beginnings, streams, strict=True)
        ]


def states(cluster):
    return [cluster.workers()[rank]["state"] for rank in RANKS]


class TestTensorParallelContextAndExpertParallelGeneration:
    @pytest.fixture
    def cluster(self, roles_of_two_shapes):
        roles_of_two_shapes.wait_until_whole()
        return roles_of_two_shapes

    def test_lone_and_concurrent_requests_are_handed_to_both_ranks(self, cluster):
        answers = [ask(cluster, size, body) for size, body in SEVERAL.items()] + together(cluster, SEVERAL)
        assert not_handed_off(answers) == []
        assert {each.record["generation_workers"][0] for each in answers} == set(RANKS)
        assert unlike_transformers(cluster, answers) == []
        cluster.wait_until_nothing_is_held()

    def test_a_next_turn_fetches_its_history_from_a_rank(self, cluster):
        first = ask(cluster, "first", request(prompt(BLOCK - 12), 12 * BLOCK))
        cluster.wait_until_nothing_is_held()
        later = ask(cluster, "later", request(first.body["prompt"] + first.choices[0]["token_ids"] + prompt(20)))
        assert later.record["pulled_tokens"] == 12 * BLOCK
        assert unlike_transformers(cluster, [first, later]) == []

    def test_status_shows_the_group(self, cluster):
        group = {"id": "generation-0", "size": 2, "in_lock_step": True}
        assert [cluster.workers()[rank]["group"] for rank in RANKS] == [group | {"rank": 0}, group | {"rank": 1}]
        assert cluster.workers()["context-0"]["group"] is None
        assert "generation-0: 2 ranks that step together" in run("baton", "status", "--url", cluster.url)

    def test_an_idle_group_burns_no_core(self, cluster):
        engines = [cluster.engine(rank) for rank in RANKS]
        time.sleep(0.5)
        before = [sum(engine.cpu_times()[:2]) for engine in engines]
        time.sleep(2)
        assert max(sum(each.cpu_times()[:2]) - then for each, then in zip(engines, before, strict=True)) < 0.2

    def test_a_killed_rank_ends_its_peer_and_the_streams_go_on_elsewhere(self, cluster):
        engines = [cluster.engine(rank) for rank in RANKS]
        answers = disturbed(cluster, lambda: cluster.signal(RANKS[1], signal.SIGKILL, engine=True))
        assert not_moved(answers) == []
        assert unlike_transformers(cluster, answers) == []
        assert psutil.wait_procs(engines, 10)[1] == []

    def test_a_drain_of_one_rank_drains_both(self, cluster):
        crashes, pid = cluster.server.log.read_text().count("has failed"), cluster.workers()[RANKS[0]]["pid"]
        answers = disturbed(cluster, lambda: cluster.http.post(f"/admin/workers/{RANKS[0]}/drain").raise_for_status())
        assert {each.record["generation_workers"][-1] for each in answers} == {"context-0"}
        assert unlike_transformers(cluster, answers) == []
        cluster.wait_until(lambda: not psutil.pid_exists(pid), "the group has left", 30)
        assert cluster.server.log.read_text().count("has failed") == crashes


class TestAGroupAlone:
    @pytest.fixture
    def cluster(self, lone_group):
        lone_group.post(request([65], 1))
        lone_group.wait_until_whole()
        return lone_group

    def test_an_adapter_outlasts_the_steps_that_its_rank_sits_out(self, cluster, tmp_path):
        adapter, copy = (make_adapter(cluster.model, tmp_path / name, seed=1) for name in ("given", "copy"))
        cluster.http.post("/v1/load_lora_adapter", json={"lora_name": "own", "lora_path": adapter}).raise_for_status()
        (tmp_path / "given/adapter_model.safetensors").unlink()
        plain = [ask(cluster, size, body) for size, body in SEVERAL.items()] + together(cluster, SEVERAL)
        adapted = together(cluster, {size: body | {"model": "own"} for size, body in SEVERAL.items()})
        assert unlike_transformers(cluster, plain) == unlike_transformers(cluster, adapted, [copy]) == []
        cluster.http.post("/v1/unload_lora_adapter", json={"lora_name": "own"}).raise_for_status()

    def test_streams_wait_for_a_group_with_a_frozen_rank(self, cluster):
        answers = disturbed(cluster, lambda: cluster.signal(RANKS[0], signal.SIGSTOP, engine=True))
        assert "made no progress" in cluster.server.log.read_text()
        assert unlike_transformers(cluster, answers) == []

    def test_it_sleeps_only_when_all_ranks_are_idle_and_wakes_as_one(self, cluster):
        pid, busy_until = cluster.workers()[RANKS[0]]["pid"], time.monotonic() + 5
        with cluster.stream(request([65], 2000, n=4, temperature=1)) as (_, events):
            while time.monotonic() < busy_until and next(events).data:
                assert states(cluster) == ["ready"] * 2
        cluster.wait_until(lambda: not any(map(cluster.engine, RANKS)), "both engines have gone", 30)
        assert states(cluster) == ["sleeping"] * 2
        assert unlike_transformers(cluster, together(cluster, SEVERAL)) == []
        assert cluster.workers()[RANKS[0]]["pid"] == pid


def test_mla_across_a_hand_off_between_groups_and_a_killed_rank(tmp_path):
    flags = "-dp=2", "--generation-args=--enable-expert-parallel", "--async-scheduling", "--disaggregate=always"
    with serving("mla experts", tmp_path, *flags) as cluster:
        answers = [ask(cluster, size, body) for size, body in SEVERAL.items()] + together(cluster, SEVERAL)
        assert not_handed_off(answers) == []
        moved = disturbed(cluster, lambda: cluster.signal(RANKS[0], signal.SIGKILL, engine=True))
        assert not_moved(moved) == []
    assert unlike_transformers(cluster, answers + moved) == []


def test_the_v2_runner(tmp_path):
    with serving("experts", tmp_path, "-dp=2", "--enable-expert-parallel", "--async-scheduling", env=ON_V2) as cluster:
        answers = [ask(cluster, "alone", SEVERAL[9]), *together(cluster, {size: SEVERAL[size] for size in (1, 9, 150)})]
        assert cluster.engine(RANKS[0]).parent().parent() == psutil.Process(), "it should use the tests' fork server"
    assert unlike_transformers(cluster, answers) == []


def test_the_ranks_of_a_dense_model_are_independent(tmp_path):
    with serving("dense", tmp_path, "-dp=2") as cluster, ThreadPoolExecutor() as pool:
        assert [cluster.workers()[rank]["group"]["in_lock_step"] for rank in RANKS] == [False, False]
        other = cluster.engine(RANKS[1])
        cluster.signal(RANKS[0], signal.SIGKILL, engine=True)
        answers = list(pool.map(lambda size: ask(cluster, size, SEVERAL[size]), SEVERAL))
        cluster.wait_until_whole()
        assert cluster.engine(RANKS[1]) == other
    assert unlike_transformers(cluster, answers) == []
