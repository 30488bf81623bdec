"""`--config`, and mistakes in flags."""

import pytest

from baton.cli.config_file import with_config_file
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


@pytest.mark.parametrize(
    ("text", "flags"),
    [
        ("quantization: null\nrevision: ~\ntokenizer:\napi-key: null\nlora-modules: []", []),
        ("%YAML 1.1\n---\nport: 9\n...\n---\n", ["--port=9"]),
        ("x-base: &base {port: 9, max_model_len: 5}\n<<: *base\nmax-model-len: 6", ["--port=9", "--max-model-len=6"]),
        ("model: &name a/b\ntokenizer: *name", ["--model=a/b", "--tokenizer=a/b"]),
        ("max-model-len: 1e5\nport: 8_000\nseed: 0x10", ["--max-model-len=100000", "--port=8000", "--seed=16"]),
        ("gap-target: 5e-2\nmax-model-len: 32k", ["--gap-target=5e-2", "--max-model-len=32k"]),
        ("api-key: 1_000\nid: 1e5\nrevision: 1234e56", ["--api-key=1_000", "--id=1e5", "--revision=1234e56"]),
        ("enforce-eager: yes\nenable-prefix-caching: Off", ["--enforce-eager", "--no-enable-prefix-caching"]),
        ("split-prefill: off\nhf-token: true\nquantization: false", ["--split-prefill=off", "--hf-token"]),
        (
            "dtype: >\n  float32\nchat-template: |\n  {{ a }}\n  $5\n",
            ["--dtype=float32", "--chat-template={{ a }}\n$5\n"],
        ),
        (
            "hf-overrides:\n  <<: {a: 1e6, b: no}\n  c: [2024-01-02, null]",
            ['--hf-overrides={"a": 1000000.0, "b": false, "c": ["2024-01-02", null]}'],
        ),
        (
            """context-args: [-cc, '{"mode": 0}', --kv-disk=/a b]""",
            ["""--context-args=-cc '{"mode": 0}' '--kv-disk=/a b'"""],
        ),
        ("dry-run: yes", ["--dry-run"]),
        ("hf-overrides.a_b: yes", ["--hf-overrides.a_b=true"]),
        ("lora-modules:\n- a=/a\n- {name: b, path: /b}", ["--lora-modules", "a=/a", '{"name": "b", "path": "/b"}']),
        ('allowed-origins: ["*"]', ['--allowed-origins=["*"]']),
        ("context-args: [--enforce-eager, --seed 1]", ["--context-args=--enforce-eager --seed 1"]),
    ],
    ids=lambda value: str(value)[:30],
)
def test_yamls_ordinary_forms(tmp_path, text, flags):
    (path := tmp_path / "flags.yaml").write_text(text)
    assert with_config_file(["--config", str(path)]) == flags


def test_a_file_gives_vllm_the_arguments_that_vllm_reads_from_it(tmp_path):
    from baton.vllm_forms.arguments import _parser

    (path := tmp_path / "flags.yaml").write_text(
        "---\nquantization: null\n<<: {max-model-len: 100_000, dtype: half}\ndtype: float32\nenforce-eager: on\n"
        "enable-prefix-caching: no\nserved-model-name: [&a one, two]\ntokenizer: *a\nhf-token: true\n"
        "chat-template: |\n  {{ a }}\n  b\nhf-overrides:\n  rope_parameters: {factor: 4.0, truncate: no}\n"
    )
    ours, theirs = with_config_file(["--config", str(path)]), _parser().load_config_file(str(path))
    assert _parser().parse_args(ours) == _parser().parse_args(theirs) != _parser().parse_args([])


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
        ("port: 1\nport: 2\n", "line 2: this name is given twice, first on line 1"),
        ("apikey: secret\n", "did you mean --api-key"),
        ("- port\n", "must have lines"),
        ("api-key: 'secret\n", "not YAML"),
        ("enforce-eager: perhaps\n", "enforce-eager"),
        ("port: 1\napi-key: ${KEY}\n", r"line 2: Baton does not fill in \${KEY}"),
        ("redis: redis://:${PASSWORD:-secret}@host\n", r"does not fill in \${PASSWORD}"),
        ("api-key: !ENV secret\n", "begins a tag"),
        ("api-key: *secret\n", "begins an alias"),
        ("api-key: [secret, null]\n", "an item of api-key is empty"),
        ("port: 1\n---\napi-key: secret\n", "line 3: a second document"),
        ("hf-overrides: &a {b: *a}\n", "aliases repeat"),
        ("hf-overrides: {a: !!int secret}\n", "does not fit"),
        ("config: other.yaml\n", "cannot name another"),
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
