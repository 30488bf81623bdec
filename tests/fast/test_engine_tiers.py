"""The tiers under vLLM's real scheduler, with real files. The made-up model fails on any wrong block."""

import errno
import random
import shutil
import threading
import time
from unittest.mock import patch

import pytest

from baton.common.errors import StartError
from baton.common.settings import WorkerSettings
from baton.engine.kv.tiers import disk as disk_tier
from baton.engine.kv.tiers.disk_folder import FORMAT
from tests.support.made_up_model import BLOCK, continuation
from tests.support.step_bench import Bench, log_of

pytestmark = pytest.mark.thorough

PROMPT = random.Random(0).choices(range(1, 250), k=5 * BLOCK + 9)
ROW = 12 << 10  # one block of the dense model, and the page of its checksum


def files(folder):
    return sorted((folder / FORMAT).glob("??/*.bin"))


def restored(bench, prompt=PROMPT, **options):
    """Also checks the answer."""
    log = log_of(prompt)
    for name, value in options.items():
        setattr(log.params, name, value)
    job = bench.run(log)
    assert bench.tokens(job) == continuation(prompt, 4)
    return bench.usage(job).restored_tokens


@pytest.fixture
def folder(tmp_path):
    """Holds the prompt's five blocks."""
    Bench(kv_disk=str(tmp_path)).run(log_of(PROMPT))
    assert len(files(tmp_path)) == 5
    return tmp_path


@pytest.mark.parametrize(
    ("layers", "mode"),
    [("dense", "plain"), ("dense", "async"), ("dense", "ngram"), ("window", "async"), ("state", "plain")],
)
def test_a_conversation_that_was_evicted_is_restored_from_ram(layers, mode):
    bench = Bench(layers, mode, blocks=22 if layers == "dense" else 62, kv_ram=4 << 20)
    history = PROMPT + bench.tokens(bench.run(log_of(PROMPT, 2 * BLOCK)))
    for token in (1, 2, 3, 4):
        bench.run(log_of([token] * 500))
    assert restored(bench, [*history, 7, 8, 9]) >= (7 if layers == "dense" else 5) * BLOCK
    assert bench.scheduler.fit.model.restore_token > 0
    bench.assert_empty()


def test_a_new_engine_is_warm_from_the_disk_and_tells_the_router(folder):
    bench = Bench(kv_disk=str(folder))
    assert restored(bench) == 5 * BLOCK
    assert bench.tier_index._blocks[0] == bench.index._blocks[0]
    assert [(tier.name, tier.used_bytes) for tier in bench.stats.tiers] == [("ram", 5 * ROW), ("disk", 5 * ROW)]


def test_a_stream_resumes_from_what_another_engine_has_just_written(tmp_path):
    first, second = Bench(kv_disk=str(tmp_path)), Bench(kv_disk=str(tmp_path))
    earlier = first.tokens(first.run(log_of(PROMPT, 70)))
    job = second.run(log_of(PROMPT, 100, earlier=[earlier]))
    assert earlier + second.tokens(job) == continuation(PROMPT, 100)
    assert second.usage(job).computed_tokens < BLOCK


@pytest.mark.parametrize("damage", ["a flipped bit", "truncated", "empty", "another block's", "gone", "a folder"])
def test_a_bad_file_is_computed_instead(folder, damage):
    bench = Bench(kv_disk=str(folder))
    path, other = random.Random(damage).sample(files(folder), 2)
    content = path.read_bytes()
    path.unlink()
    if damage == "a folder":
        path.mkdir()
    elif damage != "gone":
        flipped = content[:20] + bytes([content[20] ^ 1]) + content[21:]
        contents = {"a flipped bit": flipped, "truncated": content[:-4096], "empty": b""}
        path.write_bytes(contents.get(damage, other.read_bytes()))

    assert restored(bench) < 5 * BLOCK
    if damage != "a folder":
        assert restored(Bench(kv_disk=str(folder))) == 5 * BLOCK, "the file is written again"


def test_another_salt_finds_nothing(folder):
    assert restored(Bench(kv_disk=str(folder)), cache_salt="team a") == 0
    assert restored(Bench(kv_disk=str(folder)), cache_salt="team b") == 0
    assert restored(Bench(kv_disk=str(folder)), cache_salt="team a") == 5 * BLOCK


def test_only_the_owner_can_read_the_files(folder):
    modes = {path.stat().st_mode & 0o777 for path in (folder / FORMAT).rglob("*") if path.is_file()}
    assert (modes, (folder / FORMAT).stat().st_mode & 0o777) == ({0o600}, 0o700)


def test_the_folder_keeps_its_size_and_what_is_in_use_and_leaves_other_files_alone(folder):
    stranger = folder / FORMAT / "00" / "notes.txt"
    stranger.parent.mkdir(exist_ok=True)
    stranger.write_text("mine")
    bench = Bench(kv_disk=str(folder), kv_disk_size=30 * ROW)
    for token in range(1, 12):
        bench.run(log_of([token] * 200))
        bench.run(log_of(PROMPT))
        assert len(files(folder)) <= 30
    assert restored(Bench(kv_disk=str(folder))) == 5 * BLOCK
    assert stranger.read_text() == "mine"


def test_a_full_or_vanished_disk_fails_no_request(folder):
    bench = Bench(kv_disk=str(folder))
    with patch.object(disk_tier, "batch_store_block", side_effect=OSError(errno.ENOSPC, "No space left on device")):
        assert restored(bench, [9] * 200) == 0
    assert len(files(folder)) < 5, "old files make way"
    shutil.rmtree(folder / FORMAT)
    assert restored(bench) == 0
    bench.assert_empty()


@pytest.mark.parametrize("call", ["batch_load_block", "batch_store_block", "DiskFolder.check"])
def test_a_disk_that_hangs_delays_a_request_only_so_long_and_others_not_at_all(folder, call):
    bench, hang = Bench(kv_disk=str(folder), kv_ram=12 * ROW), threading.Event()
    stream = bench.submit(log_of([1, 2, 3], 20))
    with patch(f"baton.engine.kv.tiers.disk.{call}", side_effect=lambda *_: hang.wait(60)):
        prompts = PROMPT + [5] * 40, [6] * 200, [7] * 200
        jobs = [bench.submit(log_of(prompt)) for prompt in prompts]
        bench.step(30)
        assert bench.tokens(stream) == continuation([1, 2, 3], 20)
        bench.finish(wait_for_disk=False)
        hang.set()
    assert [bench.tokens(job) for job in jobs] == [continuation(prompt, 4) for prompt in prompts]
    bench.finish()
    bench.assert_empty()


def test_a_disk_that_is_slower_than_computing_is_left_alone_for_a_while(tmp_path):
    writer, read = Bench(kv_disk=str(tmp_path)), disk_tier.batch_load_block
    prompts = [[token] * blocks * BLOCK + [9] for token, blocks in ((1, 1), (2, 12), (3, 12))]
    for prompt in prompts:
        writer.run(log_of(prompt))
    bench = Bench(kv_disk=str(tmp_path))
    with patch.object(disk_tier, "batch_load_block", side_effect=lambda *args: (time.sleep(0.1), read(*args))):
        restored(bench, prompts[0])
    assert restored(bench, prompts[1]) == 0
    with patch.object(disk_tier, "_SPEED_SECONDS", 0):
        assert restored(bench, prompts[2]) == 12 * BLOCK


def test_other_choices_do_not_wait_for_a_disk_that_hangs(tmp_path):
    bench, hang = Bench("window", kv_disk=str(tmp_path)), threading.Event()
    with patch.object(disk_tier.DiskFolder, "check", side_effect=lambda *_: hang.wait(60)):
        job = bench.submit(log_of(PROMPT, 400, n=2))
        deadline = time.monotonic() + 20
        while len(bench.tokens(job)) < 20 and time.monotonic() < deadline:
            bench.step()
        hang.set()
    assert bench.tokens(job, 1)


def test_files_that_have_been_read_are_used_however_long_the_request_waits_for_room(folder):
    bench = Bench(blocks=22, kv_disk=str(folder))
    held = bench.run(log_of([1] * 590), hold=True)
    job = bench.submit(log_of(PROMPT))
    past_its_deadline = time.monotonic() + 1
    while time.monotonic() < past_its_deadline:
        bench.step()
    assert not bench.tokens(job)
    bench.obey(release=held)
    bench.finish()
    assert bench.usage(job).restored_tokens == 5 * BLOCK


def test_a_prompt_longer_than_ram_has_its_start_stored():
    context, bench = Bench(), Bench(kv_ram=3 * ROW)
    held = context.run(log_of(PROMPT), hold=True)
    bench.run(log_of(PROMPT, earlier=[context.tokens(held)]), handle=context.handles[held])
    assert len(bench.tier_index) == 3


def test_a_prefix_longer_than_ram_allows_is_restored_in_part(folder):
    assert restored(Bench(kv_disk=str(folder), kv_ram=6 * ROW)) == 3 * BLOCK


@pytest.mark.parametrize("seed", range(4))
def test_restores_hand_offs_preemptions_and_stops_mix_without_a_wrong_block(tmp_path, seed):
    rng, mode = random.Random(seed), ("plain", "async")[seed % 2]
    context, bench = (Bench(mode=mode, blocks=24, kv_disk=str(tmp_path), kv_ram=30 * ROW) for _ in range(2))
    prompts, wanted = [rng.choices(range(1, 250), k=rng.randrange(40, 260)) for _ in range(8)], {}
    for _ in range(30):
        prompt, count = rng.choice(prompts), rng.randrange(2, 80)
        if rng.random() < 0.3:
            held = context.run(log_of(prompt, count), hold=True)
            job = bench.submit(log_of(prompt, count, earlier=[context.tokens(held)]), handle=context.handles[held])
            wanted[job] = continuation(prompt, count)[1:]
            bench.finish()
            context.obey(release=held)
        else:
            job = bench.submit(log_of(prompt, count, rng.choice([1, 1, 2])))
            wanted[job] = continuation(prompt, count)
        bench.step(rng.randrange(6))
        if rng.random() < 0.2:
            bench.obey(stop={"job_id": job})
            del wanted[job]
    bench.finish()
    assert {job: bench.tokens(job) for job in wanted} == wanted
    assert any(bench.usage(job).restored_tokens for job in wanted)
    bench.assert_empty()


def test_bad_settings_are_named(tmp_path):
    (tmp_path / "file").touch()
    for tiers, message in [
        ({"kv_disk": str(tmp_path / "file")}, "--kv-disk .* cannot be used"),
        ({"kv_ram": 100}, "--kv-ram is too small"),
        ({"kv_disk": str(tmp_path), "kv_disk_size": 100}, "--kv-disk-size is too small"),
    ]:
        with pytest.raises(StartError, match=message):
            Bench(**tiers)
    with pytest.raises(StartError, match="--kv-disk-size needs --kv-disk"):
        WorkerSettings(kv_disk_size=1 << 30)
