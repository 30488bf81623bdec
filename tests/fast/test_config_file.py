"""`--config`, and mistakes in flags."""

import pytest

from baton.cli.main import parse
from baton.cli.vllm_flags import known_flags
from baton.common.errors import StartError

TEXT = "model: distilbert/distilgpt2\napi-key: 0123\nmax_model_len: 1000\nenforce-eager: true\nport: 9\n"


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("command", ["up", "router"])
def test_every_line_is_a_flag(tmp_path, command, encoding):
    (path := tmp_path / "flags.yaml").write_bytes(TEXT.replace("\n", "\r\n").encode(encoding))
    args = parse([command, "--config", str(path), "--port=10"])
    assert (args.model, args.api_key, args.port) == ("distilbert/distilgpt2", ["0123"], 10)
    assert args.vllm_args == ["--max-model-len=1000", "--enforce-eager"]


def test_a_flag_wins_over_the_file_and_the_file_over_a_variable(tmp_path, monkeypatch):
    (path := tmp_path / "flags.yaml").write_text(TEXT)
    monkeypatch.setenv("BATON_CONFIG", str(path))
    monkeypatch.setenv("BATON_PORT", "11")
    args = parse(["up", "other/model"])
    assert (args.model, args.port, args.api_key) == ("other/model", 9, ["0123"])


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("api-key:\n", "line 1: api-key has no value"),
        ("port: 1\nport: 2\n", "line 2: port is given a second time"),
        ("apikey: secret\n", "did you mean --api-key"),
        ("- port\n", "must have lines"),
        ("api-key: 'secret\n", "not YAML"),
        ("enforce-eager: perhaps\n", "enforce-eager"),
    ],
)
def test_a_mistake_is_named_and_no_key_is_shown(tmp_path, text, cause):
    (path := tmp_path / "flags.yaml").write_text(text)
    with pytest.raises(StartError, match=cause) as caught:
        parse(["up", f"--config={path}"])
    assert "secret" not in str(caught.value)


def test_a_mistyped_flag_gets_a_suggestion():
    with pytest.raises(StartError, match="unknown flag --max-modle-len; did you mean --max-model-len"):
        parse(["up", "--max-modle-len", "5"])


def test_the_list_of_flags_is_that_of_the_installed_vllm():
    from baton.vllm_forms.arguments import flag_list

    assert list(known_flags()) == [line.split()[0] for line in flag_list().splitlines()]
