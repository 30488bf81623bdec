"""Azure's CSV of requests, as people and spreadsheets save it."""

import contextlib
import csv
import io
import itertools
import math
import re
from collections.abc import Iterator, Sequence
from datetime import UTC, date, datetime
from typing import NamedTuple

from dateutil import parser as dates

_COLUMNS = ("timestamp", "contexttokens", "generatedtokens")
_HEADER_WITHIN_LINES = 100
_NUMERIC_DATE = re.compile(r"\b(\d{1,4})([./-]) ?(\d{1,2})\2 ?(\d{1,4})(?![\d:])")
_ORDERS = ("ymd", "dmy", "mdy")
_UNIX_TIME = re.compile(r"(\d{10})[.,]?(\d*)")  # in seconds, or in any smaller unit
_GROUPED = re.compile(r"\d{1,3}([,.'\u2019_\s]\d{3})+")
_ZERO_DECIMALS = re.compile(r"[.,]0+$")
_NO_DATE = datetime(4, 1, 1, tzinfo=UTC)


class CsvMistake(ValueError):
    def __init__(self, line: int, why: str) -> None:
        super().__init__(f"line {line}: {why}")


class _Row(NamedTuple):
    line: int
    when: str
    context: str
    generated: str


def read_rows(text: str, most_tokens: int) -> list[tuple[float, int, int]] | None:
    """Each request's Unix time, context tokens and generated tokens. None for a text without Azure's columns."""
    if not (found := _find_header(text)):
        return None
    rows = list(_rows(text, *found))
    days = _days({day[0]: row.line for row in reversed(rows) if (day := _NUMERIC_DATE.search(row.when))})
    seconds = [_seconds(row.line, row.when, days) for row in rows]
    context = _counts([(row.line, row.context) for row in rows], "ContextTokens", most_tokens)
    generated = _counts([(row.line, row.generated) for row in rows], "GeneratedTokens", most_tokens)
    return list(zip(seconds, context, generated, strict=True))


def _find_header(text: str) -> tuple[int, str] | None:
    """The number of lines above it, such as a title or Excel's `sep=;`, and its delimiter."""
    delimiters = ",;\t|"
    for above, line in enumerate(itertools.islice(io.StringIO(text, newline=None), _HEADER_WITHIN_LINES)):
        if declared := re.match(r'"?sep=(.)', line, re.IGNORECASE):
            delimiters = declared[1] + delimiters
        for delimiter in delimiters:
            if set(_COLUMNS) <= set(_names(line.split(delimiter))):
                return above, delimiter
    return None


def _names(cells: Sequence[str]) -> list[str]:
    return [re.sub(r"[\W_]", "", cell).lower() for cell in cells]


def _rows(text: str, above: int, delimiter: str) -> Iterator[_Row]:
    lines = itertools.islice(io.StringIO(text, newline=None), above, None)
    reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True)
    try:
        header = next(reader)
        names = _names(header)
        if any(names.count(column) != 1 for column in _COLUMNS):
            raise CsvMistake(above + 1, "the header must have each of TIMESTAMP, ContextTokens, GeneratedTokens once")
        columns = [names.index(column) for column in _COLUMNS]
        for row in reader:
            if row == header or not "".join(row).strip():  # files that were joined repeat their header
                continue
            line = above + reader.line_num
            if len(row) <= max(columns) or "".join(row[len(header) :]).strip():
                raise CsvMistake(line, f"it has {len(row)} cells, and the header has {len(header)}")
            yield _Row(line, *(row[column].strip() for column in columns))
    except csv.Error as error:
        raise CsvMistake(above + reader.line_num, str(error)) from None


def _days(lines: dict[str, int]) -> dict[str, date]:
    """Takes each date in digits with its first line. One order of day, month and year holds for the whole file."""
    fitting: dict[str, dict[str, date]] = {order: {} for order in _ORDERS}
    for text, line in sorted(lines.items(), key=lambda each: each[1]):
        for order in list(fitting):
            try:
                fitting[order][text] = _day(text, order)
            except ValueError:
                del fitting[order]
        if not fitting:
            raise CsvMistake(line, f"{text!r} is no date, or not in the order of those above it; write 2023-11-16")
    # A replay has only the times between requests, so the order does not matter where it leaves them alike.
    first, *others = fitting.values()
    start = min(lines, key=lines.__getitem__, default="")
    for text in first:
        if any(other[text] - other[start] != first[text] - first[start] for other in others):
            raise CsvMistake(lines[text], f"{text!r} is ambiguous: its day or its month may be first; write 2023-11-16")
    return first


def _day(text: str, order: str) -> date:
    parts = re.findall(r"\d+", text)
    fields = dict(zip("ymd" if len(parts[0]) == 4 else order, parts, strict=True))
    return date(int(fields["y"]) + 2000 * (len(fields["y"]) < 4), int(fields["m"]), int(fields["d"]))


def _seconds(line: int, text: str, days: dict[str, date]) -> float:
    if len(text) != 14 and (unix := _UNIX_TIME.fullmatch(text)):  # 14 digits are 20231116181546
        return float(f"{unix[1]}.{unix[2]}0")
    if re.fullmatch(r"\d{1,13}([.,]\d*)?", text):
        raise CsvMistake(line, f"{text!r} is ambiguous, as it may count days or seconds; write 2023-11-16 18:15:46.5")
    spelled = _NUMERIC_DATE.sub(lambda day: days[day[0]].isoformat() if day[0] in days else day[0], text, 1)
    with contextlib.suppress(ValueError):  # a hundred times as fast, for traces of millions
        when = datetime.fromisoformat(spelled)
        return when.replace(tzinfo=when.tzinfo or UTC).timestamp()
    with contextlib.suppress(ValueError, OverflowError):
        when = dates.parse(spelled, default=_NO_DATE, tzinfos=_offset)
        if when.year != _NO_DATE.year:
            return float(when.timestamp())
    raise CsvMistake(line, f"{text[:60]!r} is not a full date and time; write it as 2023-11-16 18:15:46.5")


def _offset(name: str | None, seconds: int | None) -> int:
    if name and seconds is None:
        raise ValueError("such names of time zones mean different offsets in different countries")
    return seconds or 0


def _counts(cells: Sequence[tuple[int, str]], column: str, most: int) -> Iterator[int]:
    """Counts are whole, so 1.000 is a thousand unless its whole column has decimals."""
    has_decimals = all(_ZERO_DECIMALS.search(text) for _, text in cells)
    for line, text in cells:
        whole = text if _GROUPED.fullmatch(text) and not has_decimals else _ZERO_DECIMALS.sub("", text)
        try:
            count = float(re.sub(r"\D", "", whole) if _GROUPED.fullmatch(whole) else whole)
        except ValueError:
            count = math.nan
        if not (0 <= count <= most and count.is_integer()):
            raise CsvMistake(line, f"{column} is {text[:60]!r}, not a whole number from 0 to {most}")
        yield int(count)
