"""Which files are a model's weights, what names them, and their download."""

import json
import os
import random
from unittest.mock import patch

import httpx
import pytest

from baton.cli.download import fetch_model
from baton.common import file_digests
from baton.common.errors import StartError
from baton.common.file_digests import FileChanged, Snapshot, unchanged

COMMIT = "a" * 40
HASH = "b" * 64


def write_model(folder, weights=b"w" * 100):
    folder.mkdir(parents=True)
    (folder / "config.json").write_text("{}")
    (folder / "model-1.safetensors").write_bytes(weights)
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": {"a": "model-1.safetensors"}}))
    return str(folder)


@pytest.fixture
def cache(tmp_path, monkeypatch):
    write_model(tmp_path / "models--some--model" / "snapshots" / COMMIT)
    (tmp_path / "models--some--model" / "refs").mkdir()
    (tmp_path / "models--some--model" / "refs" / "main").write_text(COMMIT)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path))


@pytest.fixture
def file(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    (file := tmp_path / "model.safetensors").write_bytes(bytes(3 << 20))
    return file


@pytest.fixture
def settled(monkeypatch):
    monkeypatch.setattr(file_digests, "_SETTLED_NS", -(10**9))


def start(file):
    """The digest as a new process finds it, and whether it read the file."""
    file_digests._remembered_digest.cache_clear()
    with patch.object(file_digests, "_read_digest", wraps=file_digests._read_digest) as read:
        return Snapshot([file]).digests[file.name], read.called


def flip_a_bit(file, position=0):
    """In place, and with its time put back."""
    before = file.stat()
    with file.open("r+b") as opened:
        os.pwrite(opened.fileno(), bytes([os.pread(opened.fileno(), 1, position)[0] ^ 1]), position)
    os.utime(file, ns=(before.st_atime_ns, before.st_mtime_ns))
    while file.stat().st_ctime_ns == before.st_ctime_ns:  # until the file system's clock has ticked
        os.utime(file, ns=(before.st_atime_ns, before.st_mtime_ns))


def test_every_byte_counts_and_a_file_is_read_once_for_each_change(file, settled):
    seen, last = {start(file)[0]}, file.stat().st_size - 1
    for position in (0, last, *random.Random(0).sample(range(1, last), 6)):
        flip_a_bit(file, position)
        digest, was_read = start(file)
        assert was_read
        assert digest not in seen
        assert start(file) == (digest, False)
        seen.add(digest)


def test_a_file_that_has_just_changed_is_not_remembered(file):
    with patch.object(file_digests.time, "time_ns", return_value=file.stat().st_ctime_ns + 10**9):
        assert [start(file)[1] for _ in range(2)] == [True, True]


@pytest.mark.parametrize("damage", [b"", b'[[1, 2, 3, 4], "ab', b"\xff", b"{}", "no folder"])
def test_a_note_that_is_damaged_or_cannot_be_written_costs_only_a_reading(file, settled, damage, monkeypatch):
    digest = start(file)[0]
    if damage == "no folder":
        monkeypatch.setenv("XDG_CACHE_HOME", str(file))
    else:
        (note,) = (file.parent / "cache").glob("baton/*/*")
        note.write_bytes(damage)
    assert start(file) == (digest, True)


def test_a_file_of_the_hub_goes_by_the_hubs_hash_until_another_takes_its_place(file, tmp_path):
    (blobs := tmp_path / "models--some--model" / "blobs").mkdir(parents=True)
    file.rename(blobs / HASH)
    file.symlink_to(blobs / HASH)
    assert start(file) == (HASH, False)
    file.unlink()
    file.write_bytes(b"tuned")
    assert start(file)[0] != HASH


@pytest.mark.parametrize(
    "change",
    [
        flip_a_bit,
        lambda file: [flip_a_bit(file), flip_a_bit(file)],
        lambda file: file.unlink(),
        lambda file: file.with_suffix(".bin").touch(),
    ],
    ids=["changed", "changed and put back", "gone", "come"],
)
def test_a_file_that_changes_during_a_load_is_named(file, settled, change):
    with pytest.raises(FileChanged, match=r"model\.\w+ changed while"), unchanged([file, file.with_suffix(".bin")]):
        change(file)


def test_consolidated_weights_are_not_counted_again(tmp_path):
    folder = write_model(tmp_path / "model")
    (tmp_path / "model" / "consolidated.safetensors").write_bytes(b"w" * 100)
    assert fetch_model(folder, None) == 100


def test_a_cached_model_needs_no_hub_and_a_dropped_connection_gets_one_line(cache):
    with patch("huggingface_hub.HfApi") as hub:
        hub.return_value.list_repo_files.side_effect = httpx.ReadError("reset")
        assert fetch_model("some/model", None) == 100
        with pytest.raises(StartError, match=r"cannot download .* reset"):
            fetch_model("other/model", None, "token")
    assert hub.call_args.kwargs["token"] == "token"
