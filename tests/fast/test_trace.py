import codecs
import json
import tarfile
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
        pytest.param(b"[\n" + FIRST + b",\n" + SECOND + b"\n]", id="array"),
        pytest.param(FIRST.replace(b"512", b"512.0") + b"\n" + SECOND.replace(b"513", b'"513"'), id="floats and text"),
    ],
)
def test_the_form_of_the_file_does_not_change_the_requests(tmp_path: Path, content: bytes) -> None:
    (tmp_path / "trace").write_bytes(content)
    assert read_trace(tmp_path / "trace") == [TraceRequest(0.0, 512, 5, (7,)), TraceRequest(1.5, 513, 1, (7, 8))]


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        (FIRST[:20], "truncated"),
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


def test_bytes_that_are_not_text_are_an_error(tmp_path):
    (tmp_path / "trace").write_bytes(b"\xff\xfe")
    with pytest.raises(TraceError, match="can't decode"):
        read_trace(tmp_path / "trace")


def test_a_trace_needs_no_hash_ids(tmp_path):
    (tmp_path / "trace").write_text('{"timestamp": 0, "input_length": 700, "output_length": 5}')
    assert read_trace(tmp_path / "trace") == [TraceRequest(0.0, 700, 5)]


@pytest.mark.parametrize("comma", [",", ";", ", "])
def test_azures_csv(tmp_path, comma):
    rows = (
        "TIMESTAMP,ContextTokens,GeneratedTokens\r\n2023-11-16 18:15:46.5,374,44\r\n2023-11-16 18:15:48,396.0,9\r\n,,"
    )
    (tmp_path / "trace.csv").write_bytes(codecs.BOM_UTF8 + rows.replace(",", comma).encode())
    first, second = read_trace(tmp_path / "trace.csv")
    assert (second.arrival_seconds - first.arrival_seconds, second.input_tokens, second.output_tokens) == (1.5, 396, 9)


HEADER = "TIMESTAMP,ContextTokens,GeneratedTokens\n"
ROWS = "2023-11-30 23:59:58,1000,44\n2023-12-01 00:00:01.5,12345,9\n"


def with_times(first, second):
    return f'{HEADER}"{first}",1000,44\n"{second}",12345,9\n'


@pytest.mark.parametrize(
    "text",
    [
        "Requests, November\n\n,,\n" + HEADER + ROWS,
        "sep=;\n" + (HEADER + ROWS).replace(",", ";"),
        "sep=^\rA title\r" + (HEADER + ROWS).replace(",", "^").replace("\n", "\r"),
        '" Time Stamp ",Context Tokens,generated_tokens\n' + ROWS,
        HEADER + ROWS.replace("\n", "\n" + HEADER, 1),
        HEADER + ROWS.replace("1000", '"1,000"').replace("12345", "12 345"),
        HEADER
        + ROWS.replace("1000", "1.000").replace("12345", "12.345").replace(",44", ",44.000").replace(",9", ",9.000"),
        'note,GeneratedTokens,ContextTokens,TIMESTAMP\n"a\nb",44,1e3,2023-11-30 23:59:58\n,9,12345,20231201T000001.5',
        with_times("11/30/2023 11:59:58 PM", "12/1/2023 12:00:01.5 AM"),
        with_times("30.11.2023 23:59:58", "01.12.2023 00:00:01,5"),
        with_times("11/30/23 23:59:58", "12/01/23 00:00:01.5"),
        with_times("2023/11/30 23:59:58", "2023/12/1 0:00:01.5"),
        with_times("Thu, 30 Nov 2023 23:59:58 GMT", "December 1, 2023 1:00:01.5 +01:00"),
        with_times("1701388798", "1701388801500"),
    ],
    ids=range(14),
)
def test_a_csv_reads_the_same_however_it_was_saved(tmp_path, text):
    (tmp_path / "trace.csv").write_text(text)
    assert read_trace(tmp_path / "trace.csv") == [
        TraceRequest(1701388798, 1000, 44),
        TraceRequest(1701388801.5, 12345, 9),
    ]


def test_the_order_of_day_and_month_does_not_matter_within_one_day(tmp_path):
    (tmp_path / "trace.csv").write_text(with_times("01/02/2024 10:00", "01/02/2024 10:01"))
    first, second = read_trace(tmp_path / "trace.csv")
    assert second.arrival_seconds - first.arrival_seconds == 60


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (with_times("01/02/2024 10:00", "02/02/2024 10:00"), "line 3: '02/02/2024' is ambiguous"),
        (with_times("13/02/2024 10:00", "02/14/2024 10:00"), "line 3: '02/14/2024' is no date, or not in the order"),
        (with_times("45246.76", "45246.77"), "line 2: '45246.76' is ambiguous"),
        (with_times("15:46.5", "15:48.0"), "line 2: '15:46.5' is not a full date"),
        (with_times("2023-11-16 10:00 IST", "2023-11-16 10:01 IST"), "line 2: .* is not a full date"),
        ("A title\n" + HEADER + ROWS.replace("12345", "12,345"), "line 4: it has 4 cells"),
        (HEADER + ROWS.replace("44", "N/A"), "line 2: GeneratedTokens is 'N/A'"),
        (HEADER + ROWS.replace("44", "4.5"), "line 2: GeneratedTokens is '4.5'"),
        ("Timestamp," + HEADER, "line 1: the header must have each"),
    ],
    ids=range(9),
)
def test_a_csv_that_could_be_misread_is_refused_with_its_line(tmp_path, text, cause):
    (tmp_path / "trace.csv").write_text(text)
    with pytest.raises(TraceError, match=cause):
        read_trace(tmp_path / "trace.csv")


def test_conversations_from_a_folder_or_an_archive_keep_their_turns_and_ids_apart(tmp_path):
    turns = [{"in": 64, "out": 3, "hash_ids": [1]}, {"in": 130, "out": 4, "hash_ids": [1, 2], "think_time": 7200}]
    (tmp_path / "agents").mkdir()
    for name in ("a", "b"):
        (tmp_path / "agents" / f"{name}.json").write_text(json.dumps({"requests": turns, "block_size": 64}))
    with tarfile.open(tmp_path / "agents.tar.xz", "w:xz") as archive:
        archive.add(tmp_path / "agents", "agents")

    requests = read_trace(tmp_path / "agents")

    assert requests == read_trace(tmp_path / "agents.tar.xz")
    seen = [(each.arrival_seconds, each.conversation, each.scope, each.hash_ids) for each in requests]
    assert seen == [(0, 0, 0, (1,)), (30, 1, 1, (1,)), (60, 0, 0, (1, 2)), (90, 1, 1, (1, 2))]
