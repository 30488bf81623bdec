"""Which files are a model's weights, what names them, and their download."""

import json
from unittest.mock import patch

import httpx
import pytest

from baton.cli.download import fetch_model
from baton.common.errors import StartError
from baton.common.weights import revision_of

COMMIT = "a" * 40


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


def test_a_branch_stands_for_its_commit_and_a_folder_for_its_content(cache, tmp_path):
    assert revision_of("some/model", "main") == revision_of("some/model", None) == COMMIT
    one, copy, other = (write_model(tmp_path / name, data) for name, data in (("a", b"1"), ("b", b"1"), ("c", b"2")))
    assert revision_of(one, None) == revision_of(copy, None) != revision_of(other, None)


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
