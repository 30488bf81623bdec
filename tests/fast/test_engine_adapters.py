"""An adapter whose files are saved over never meets the KV of the old ones: in an engine, a handle or a tier."""

import itertools
import random

import pytest

from baton.engine.model.adapter_revisions import AdapterRevisions
from baton.v1 import types_pb2 as pb
from tests.support.made_up_model import BLOCK, continuation
from tests.support.step_bench import Bench, log_of

pytestmark = pytest.mark.thorough

PROMPT = random.Random(0).choices(range(1, 250), k=3 * BLOCK + 9)
LORA = ("--enable-lora",)


@pytest.fixture
def save(tmp_path):
    def save(weights, number=1):
        (folder := tmp_path / f"adapter{number}").mkdir(exist_ok=True)
        (folder / "adapter_model.safetensors").write_text(weights)
        return pb.Adapter(engine_name=f"adapter{number}@0", engine_id=number, path=str(folder))

    return save


def asking(adapter, *arguments, **options):
    log = log_of(PROMPT, *arguments, **options)
    log.adapter.CopyFrom(adapter)
    return log


def cached(bench, adapter):
    job = bench.run(asking(adapter))
    assert bench.tokens(job) == continuation(PROMPT, 4)
    bench._loop._adapters.advance()
    return bench.usage(job).cached_tokens


def test_an_engine_that_reads_other_files_after_an_eviction_starts_cold(save):
    bench, other = Bench(flags=LORA, kv_ram=4 << 20), save("other", 2)
    found = []
    for weights in ("old", "old", "new", "new", "old"):
        found.append(cached(bench, save(weights)))
        cached(bench, other)
        assert bench.model.adapters == {2}
    assert found == [0, 3 * BLOCK, 0, 3 * BLOCK, 3 * BLOCK]


def test_an_adapter_in_use_is_not_evicted(save):
    bench = Bench(flags=LORA)
    bench.submit(asking(save("old"), 20))
    bench.obey(call={"load_adapter": save("other", 2)})
    bench._loop._adapters.advance()
    assert bench.model.adapters == {1}
    assert bench.core.vllm_config.lora_config.max_cpu_loras > 1000, "nor by vLLM"


def test_an_engine_that_restarts_with_other_files_restores_nothing(save, tmp_path):
    found = [cached(Bench(flags=LORA, kv_disk=str(tmp_path)), save(weights)) for weights in ("old", "old", "new")]
    assert found == [0, 3 * BLOCK, 0]


@pytest.mark.parametrize("how", ["hand-off", "pin"])
@pytest.mark.parametrize("weights", ["old", "new"])
def test_a_handle_is_read_only_with_the_same_files(save, how, weights):
    holder, reader = Bench(flags=LORA), Bench(flags=LORA)
    held = holder.run(asking(save("old")), hold=how == "hand-off")
    handle = holder.handles[held] if how == "hand-off" else holder.pin(asking(save("old")))[1].opaque
    job = reader.run(asking(save(weights), earlier=[continuation(PROMPT, 1)]), handle=handle)
    assert reader.tokens(job) == continuation(PROMPT, 4)[1:]
    assert (reader.usage(job).computed_tokens == len(PROMPT)) == (weights == "new")


def test_files_that_change_while_they_are_read_are_refused(save):
    bench = Bench(flags=LORA)
    bench.model.add_lora = lambda request: (bench.model.adapters.add(1), save("new"))
    (output,) = bench.outputs[bench.run(asking(save("old")))]
    assert (output.failure.code, bench.model.adapters) == (pb.FAILURE_CODE_REFUSED, set())
    assert "changed while it was being loaded" in output.failure.message


@pytest.mark.parametrize("seed", range(5))
def test_one_name_never_stands_for_two_sets_of_files(seed):
    rng, revisions = random.Random(seed), AdapterRevisions()
    plain = [pb.Adapter(engine_name=f"{name}@0", path=name) for name in "abc"]
    mixes = [
        pb.Adapter(engine_name=f"mix {number}", parts=[{"adapter": each} for each in pair])
        for number, pair in enumerate(itertools.combinations(plain, 2))
    ]
    on_disk, meanings = dict.fromkeys("abc", "0"), {}
    for _ in range(200):
        on_disk[rng.choice("abc")] = rng.choice("012")
        adapter = rng.choice(plain + mixes)
        digests = [on_disk[each.path] for each in [part.adapter for part in adapter.parts] or [adapter]]
        revisions.note(adapter, digests)
        log = pb.TokenLog(adapter=adapter)
        revision = revisions.apply(log)
        assert meanings.setdefault(log.adapter.engine_name, (digests, revision)) == (digests, revision)
        if adapter.parts and rng.random() < 0.5:
            revisions.forget(adapter)
            pinned = pb.TokenLog(adapter=adapter)
            revision = revisions.apply(pinned)
            assert meanings.get(pinned.adapter.engine_name, (None, revision))[1] == revision
    assert {each.engine_name for each in plain} & set(meanings), "routers' names are used while they can be"
