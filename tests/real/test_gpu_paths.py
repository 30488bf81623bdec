"""The same-answers suite through real vLLM, on the code paths that GPUs take and with each kind of cache."""

import contextlib
import functools
import shutil
import signal
from concurrent.futures import ThreadPoolExecutor, wait
from dataclasses import dataclass

import pytest
from safetensors.torch import load, save_file

from baton.scheduling.cache_shape import CPU_BLOCK_SIZE
from harness.cluster import baton_up
from harness.requests import SEEDED
from tests.device import answers, cache
from tests.device.answers import long_requests, prompt, request
from tests.device.verdicts import Judge, not_handed_off, not_moved
from tests.support.gpu_environments import AS_ON_GPUS, ON_V2
from tests.support.reference import vllm_serve
from tests.support.tiny_models import build_model

pytestmark = [pytest.mark.variant, pytest.mark.usefixtures("one_import_for_each_gpu_environment")]

ASYNC = "--async-scheduling"
NGRAM = '--speculative-config={"method": "ngram", "num_speculative_tokens": 3, "prompt_lookup_min": 1}'
BLOCK = 128  # the unit of the prompts' lengths, which is a whole number of blocks with each kind of cache


@dataclass(frozen=True)
class Model:
    kind: str
    reference_flags: tuple[str, ...] = ()
    is_on_v2: bool = False
    cache_room: int = 45 * CPU_BLOCK_SIZE  # of a stream of 1,410 tokens
    hits: tuple[int, ...] = (0, 640, 512, 256)  # of `cache.hits`

    @property
    def variables(self):
        return ON_V2 if self.is_on_v2 else AS_ON_GPUS


EXPERTS = Model("experts")
V2 = Model("dense", is_on_v2=True)
WINDOW = Model("window", cache_room=(45 + 2 * 8) * CPU_BLOCK_SIZE, hits=(0, 640, 0, 0))
# These two flags take `vllm serve` round its faults on CPUs. There it also keeps no prefix cache for MLA.
MLA = Model("mla", ('-cc={"custom_ops": ["none"]}',), cache_room=89 * 16, hits=(0, 0, 0, 0))
# A block must hold one recurrent state, which here makes it 64 tokens.
MAMBA = Model("mamba", ("--no-enable-prefix-caching",), cache_room=(23 + 2 * 2) * 64, hits=(0, 640, 0, 0))
# Those of one model follow each other, to share its `vllm serve`.
VARIANTS = {
    "tensor parallel 2": (EXPERTS, ASYNC, "-tp=2"),
    "tensor parallel 2 to 1, and back in a drain": (EXPERTS, ASYNC, "--context-args=-tp 2"),
    "n-gram speculation": (EXPERTS, NGRAM, "--no-async-scheduling"),
    "V2 runner": (V2, ASYNC),
    "sliding window": (WINDOW, ASYNC),
    "MLA": (MLA, ASYNC),
    "Mamba hybrid": (MAMBA, ASYNC),
}
WITH_TIERS = ("tensor parallel 2", "sliding window", "Mamba hybrid")
COMMON = ("--dtype=float32", "--max-model-len=2048", "--max-num-seqs=16")


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    return functools.cache(lambda model: build_model(model.kind, tmp_path_factory.mktemp(model.kind)))


@pytest.fixture(scope="module")
def judges(folders, tmp_path_factory):
    with contextlib.ExitStack() as stack:

        @functools.lru_cache(1)
        def judge(model):
            stack.close()
            flags = *COMMON, "--no-async-scheduling", *model.reference_flags
            server = vllm_serve(tmp_path_factory.mktemp("vllm"), folders(model), *flags, env=model.variables)
            return Judge(stack.enter_context(server), is_exact=True)

        yield judge


@pytest.fixture
def up(folders, tmp_path):
    def up(model, *flags):
        flags = folders(model), *COMMON, "--kv-cache-cap=256MB", "--disaggregate=always", *flags
        return baton_up(tmp_path, "--model", *flags, env=model.variables)

    return up


def moved_by_a_kill_and_a_drain(cluster, tokens):
    moved = [
        each for fault in (answers.killed, answers.drained) for each in fault(cluster, long_requests(BLOCK, tokens))
    ]
    assert not_moved(moved) == []
    return moved


def restored_by_another_worker(cluster):
    body = request([*prompt(3 * BLOCK + 4), 65], 12, **SEEDED)
    cluster.post(body | {"max_tokens": 1})
    cluster.wait_until_whole()
    cluster.signal("context-0", signal.SIGKILL)
    answer = answers.ask(cluster, "restored", body)
    assert answer.record["restored_tokens"] == 3 * BLOCK
    return [answer]


def test_asynchronous_scheduling_with_experts_and_preemption(up, judges):
    with up(EXPERTS, ASYNC, f"--generation-args=--num-gpu-blocks-override {3072 // CPU_BLOCK_SIZE}") as cluster:
        found = answers.handed_off(cluster, BLOCK)
        found += answers.together(cluster, {size: request(prompt(size), 1000, **SEEDED) for size in range(10, 14)})
        assert not_handed_off(found) == []
        assert cluster.metrics("generation-0")["vllm:num_preemptions_total"] > 0
        assert all(cluster.metrics()[f"baton_{name}_total"] > 0 for name in ("preemptions", "recomputed_tokens"))
        found += moved_by_a_kill_and_a_drain(cluster, 60)
    assert judges(EXPERTS).wrong(found) == []


def test_flex_work_is_paused_and_preempted_under_asynchronous_scheduling(up, judges):
    flags = ASYNC, "--context=0", f"--num-gpu-blocks-override={2304 // CPU_BLOCK_SIZE}"
    flex = {name: body | {"service_tier": "flex"} for name, body in long_requests(BLOCK, 400).items()}
    with up(EXPERTS, *flags) as cluster, ThreadPoolExecutor() as pool:
        running, found = pool.submit(answers.together, cluster, flex), []
        while not wait([running], 0.3).done:
            found.append(answers.ask(cluster, "beside flex work", request(prompt(1900 + len(found)), 3)))
    assert any(each.record["preemptions"] for each in running.result())
    assert not any(each.record["preemptions"] for each in found)
    assert judges(EXPERTS).wrong([*running.result(), found[0]]) == []


def test_a_pipeline_serves_whole_requests_since_nixl_cannot_read_it(up, judges):
    with up(EXPERTS, "--no-async-scheduling", "--generation-args=-pp 2") as cluster:
        found = answers.together(cluster, answers.short_requests(BLOCK))
        assert {(each.record["placement"], len(each.record["timeline"])) for each in found} == {("local", 4)}
        found += answers.killed(cluster, long_requests(BLOCK, 100))
    assert judges(EXPERTS).wrong(found) == []


def test_an_idle_worker_restarts_when_a_rank_dies_with_new_draws_and_no_kv_of_the_old_weights(folders, tmp_path):
    model, disk = shutil.copytree(folders(EXPERTS), tmp_path / "model"), tmp_path / "kv"
    flags = "--context=0", "--generation=1", "-tp=2", "--kv-cache-cap=256MB", f"--kv-disk={disk}"

    def first_answers():
        bodies = request([65], 12, temperature=2), request([*prompt(2 * BLOCK), 65], 2)
        draws, long = map(cluster.post, bodies)
        return draws.json()["choices"][0]["token_ids"], cluster.record(long)["cached_tokens"]

    with baton_up(tmp_path, "--model", model, *COMMON, *flags, env=EXPERTS.variables) as cluster:
        draws, _ = first_answers()
        cluster.wait_until(
            lambda: len(list(disk.rglob("*.bin"))) == 2 * BLOCK // CPU_BLOCK_SIZE, "the blocks are on the disk"
        )
        weights = load((model / "model.safetensors").read_bytes())
        weights["model.layers.0.self_attn.v_proj.weight"][3, 5] += 1e-6
        save_file(weights, model / "model.safetensors", {"format": "pt"})

        engine = cluster.engine("generation-0")
        max(engine.children(), key=lambda child: child.memory_info().rss).kill()
        cluster.wait_until(lambda: not engine.is_running(), "the engine has ended", 30)
        cluster.wait_until_whole(settle=True)
        later_draws, cached = first_answers()
    assert (later_draws != draws, cached) == (True, 0)


@pytest.mark.parametrize("name", VARIANTS)
def test_answers_are_vllms_through_hand_offs_a_kill_and_a_drain(name, up, judges, tmp_path):
    model, *flags = VARIANTS[name]
    with up(model, *flags, *[f"--kv-disk={tmp_path / 'kv'}"] * (name in WITH_TIERS)) as cluster:
        found = answers.handed_off(cluster, BLOCK)
        assert not_handed_off(found) == []
        assert {each.record["recomputed_tokens"] for each in found} == {0}
        assert cluster.workers()["generation-0"]["cost"]["transfer_token"] > 0
        if NGRAM in flags:
            assert cluster.metrics("generation-0")["vllm:spec_decode_num_accepted_tokens_total"] > 0
        assert cache.hits(cluster, BLOCK) == [(tokens, tokens) for tokens in model.hits]
        counted, taken = cache.room(cluster, 1410)
        assert counted == model.cache_room
        assert 0.85 * counted < taken < counted + 2 * BLOCK
        cluster.wait_until_nothing_is_held()
        found += moved_by_a_kill_and_a_drain(cluster, 24 if model is V2 else 100)
        if name in WITH_TIERS:
            found += restored_by_another_worker(cluster)
    assert judges(model).wrong(found) == []
