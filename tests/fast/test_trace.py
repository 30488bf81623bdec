import codecs
from pathlib import Path

import pytest

from baton.common.trace import TraceError, TraceRequest, read_trace

FIRST = b'{"timestamp": 0, "input_length": 512, "output_length": 5, "hash_ids": [7]}'
SECOND = b'{"timestamp": 1500, "input_length": 513, "output_length": 1, "hash_ids": [7, 8]}'


@pytest.mark.parametrize(
    "content",
    [
        pytest.param(FIRST + b"\n" + SECOND + b"\n", id="clean"),
        pytest.param(codecs.BOM_UTF8 + FIRST + b"\n" + SECOND, id="byte order mark"),
        pytest.param(FIRST + b"\r\n" + SECOND + b"\r\n", id="CRLF"),
        pytest.param(b"\n" + FIRST + b"\n \t\n" + SECOND + b"\n\n", id="blank lines"),
        pytest.param(SECOND + b"\n" + FIRST, id="out of order"),
    ],
)
def test_the_form_of_the_file_does_not_change_the_requests(tmp_path: Path, content: bytes) -> None:
    (tmp_path / "trace").write_bytes(content)
    assert read_trace(tmp_path / "trace") == [TraceRequest(0.0, 512, 5, (7,)), TraceRequest(1.5, 513, 1, (7, 8))]


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        (FIRST[:20], "truncated"),
        (b"\xff\xfe", "malformed"),
        (b"[]", "object"),
        (b'{"timestamp": 0}', "input_length"),
        (FIRST.replace(b": 0", b": -1"), "timestamp"),
        (FIRST.replace(b": 5,", b": 0,"), "output_length"),
        (FIRST.replace(b"512", b"513"), "need 2 hash_ids"),
    ],
)
def test_a_bad_line_is_named_with_its_cause(tmp_path: Path, line: bytes, cause: str) -> None:
    (tmp_path / "trace").write_bytes(FIRST + b"\n\n" + line)
    with pytest.raises(TraceError, match=f"line 3: .*{cause}"):
        read_trace(tmp_path / "trace")


def test_a_missing_or_empty_file_is_an_error(tmp_path: Path) -> None:
    with pytest.raises(TraceError, match="No such file"):
        read_trace(tmp_path / "trace")
    (tmp_path / "trace").write_text("\n")
    with pytest.raises(TraceError, match="holds no requests"):
        read_trace(tmp_path / "trace")
