"""Flags, variables and sizes, as people type them."""

import pytest

from baton.cli.machine import cache_room, process_bytes
from baton.cli.main import parse
from baton.common.errors import StartError
from baton.common.processes import share
from baton.common.sizes import CacheBytes, format_size, parse_size


def test_a_flag_wins_over_its_variable_and_the_rest_goes_to_vllm(monkeypatch):
    monkeypatch.setenv("BATON_PORT", "1234")
    monkeypatch.setenv("BATON_GRPC_PORT", " 4321\n")
    monkeypatch.setenv("BATON_API_KEY", "one, two\n")
    args = parse(["router", "some/model", "--port", "99", "--dtype", "float32"])
    assert (args.model, args.port, args.grpc_port, args.api_key) == ("some/model", 99, 4321, ["one", "two"])
    assert args.vllm_args == ["--dtype", "float32"]


def test_a_router_keeps_its_models_flags_apart_from_its_own(monkeypatch):
    monkeypatch.setenv("BATON_MODEL_ARGS", "--dtype half --hang_seconds 9 --drain-seconds=1 '--chat-template=a, b'")
    args = parse(["router", "--drain-seconds=2", "--tool-call-parser=hermes"])
    assert (args.hang_seconds, args.drain_seconds, args.vllm_args) == (9, 2, ["--tool-call-parser=hermes"])
    assert args.model_args == "--dtype half '--chat-template=a, b'"


def test_vllms_ways_to_give_a_key_do_not_leave_the_router_open(monkeypatch):
    assert parse(["up", "--api_key=secret"]).api_key == ["secret"]
    monkeypatch.setenv("VLLM_API_KEY", "other")
    assert parse(["router"]).api_key == ["other"]


@pytest.mark.parametrize(
    "flag",
    ["--port=70000", "--port=x", "--api-key=", "--hang-seconds=nan", "--kv-cache-size=lots", "--disaggregate=no"],
)
def test_a_bad_value_gets_one_line_that_names_the_flag(flag, capsys):
    with pytest.raises(SystemExit):
        parse(["up", flag])
    (line,) = capsys.readouterr().err.splitlines()
    assert flag.partition("=")[0] in line


@pytest.mark.parametrize(
    ("text", "size"), [("0", 0), ("512", 512), ("1.5 kb", 1536), ("4G", 4 << 30), ("2MiB", 2 << 20)]
)
def test_sizes_are_read(text, size):
    assert parse_size(text) == size


def test_sizes_are_written_in_the_largest_unit_that_fits():
    sizes = [0, 1023, 1024, (1 << 20) - 1, 5 << 30, 3000 << 40]
    assert list(map(format_size, sizes)) == ["0 B", "1023 B", "1.0 KB", "1.0 MB", "5.0 GB", "3000.0 TB"]


def test_only_a_static_cache_has_a_percentage():
    used, total = 199_124_582, 1_072_064_102
    assert CacheBytes(False, used, 0, total, total).describe() == "Cache usage static 18.6% of 1022.4 MB"
    assert CacheBytes(True, 5, 0, used, total).describe() == "Cache usage dynamic 189.9 MB"


def test_each_worker_gets_its_own_devices_while_they_last():
    assert share("01234", 2) == [["0", "1"], ["2", "3"]]
    assert share("01", 3) == [["0"], ["1"], ["0"]]


def test_too_little_memory_is_named():
    with pytest.raises(StartError, match=r"too little memory: 2 workers need 4\.6 GB, and 4\.0 GB is free"):
        cache_room(4 << 30, (2 << 30) + process_bytes(3, imports=1), workers=2, cache_size=None)
