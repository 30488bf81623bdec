"""The keys file, as people write it."""

import codecs
import random
from pathlib import Path

import pytest

from baton.common.errors import StartError
from baton.router.front.http.key_file import NamedKey, parse_keys

MERGED = """---
standard: &standard {weight: 2, tokens-per-minute: 5}
keys:
  - <<: *standard
    name: a
    key: |
      0123
    tokens_per_minute: 1e3
    models: null
"""


def parse(text):
    return parse_keys(text.encode() if isinstance(text, str) else text, Path("keys"))


@pytest.mark.parametrize(
    "text",
    [
        "- name: a\n  key: 0123\n  weight: 2\n  tokens_per_minute: 1000\n",
        codecs.BOM_UTF8
        + b"# teams\r\nkeys:\r\n  - name: a\r\n    key: '0123'\r\n    weight: 2.0\r\n    tokens-per-minute: 1_000",
        '[{"name": "a", "key": "0123", "weight": 2, "tokens_per_minute": 1e3, "admin": null}]'.encode("utf-16"),
        "- {name: a, key: 0123, weight: 2, tokens_per_minute: 1.0e+3, models: '*', admin: No, share_cache: no}\n---\n",
        "- {name: a, key: 0123, weight: 2, tokens_per_minute: 1000, models: [b, '*'], concurrent_requests: ~}",
        MERGED,
    ],
    ids=range(6),
)
def test_a_file_reads_the_same_however_it_was_written(text):
    assert parse(text) == [NamedKey("a", "0123", 2, 1000)]


@pytest.mark.parametrize(
    ("field", "expected"),
    [
        ("models: a/b", {"models": ["a/b"]}),
        ("models: a/b, c", {"models": ["a/b", "c"]}),
        ("models: |\n    a/b\n    c\n", {"models": ["a/b", "c"]}),
        ("models: []", {"models": []}),
        ("admin: yes", {"admin": True}),
        ("share-cache: 007", {"share_cache": "007"}),
        (
            "requests_per_minute: 1_200\n  concurrent_requests: 8",
            {"requests_per_minute": 1200, "concurrent_requests": 8},
        ),
    ],
)
def test_fields(field, expected):
    assert parse(f"- name: a\n  key: b\n  {field}") == [NamedKey("a", "b", **expected)]


def test_an_entry_can_be_the_pattern_of_another():
    first, second = parse("- &first {name: a, key: b, models: [c]}\n- {<<: *first, name: d, key: [e, f]}")
    assert (first, second) == (NamedKey("a", "b", models=["c"]), NamedKey("d", ["e", "f"], models=["c"]))


@pytest.mark.parametrize("text", ["[]", "keys: []\n", "# nobody\n---\n[]\n"])
def test_an_empty_list_has_no_key(text):
    assert parse(text) == []


LAUGHS = "x-0: &a0 [b, b]\n" + "".join(f"x-{n + 1}: &a{n + 1} [*a{n}, *a{n}]\n" for n in range(40)) + "keys: []"


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("", r"or `\[\]` for no key"),
        ("keys:\n", "must be a list"),
        ("SECRET", "must be a list"),
        ("- {name: a, key: SECRET", "not YAML"),
        ("- {name: a}", "line 1: Object missing required field `key`"),
        ("- {name: a, key: null}", "missing required field `key`"),
        ("- {name: a, key: b, SECRET: c}", "its fields can be"),
        ("- {name: a, key: SECRET, weight: 0}", "weight"),
        ("- {name: a, key: SECRET, models: }", "a field is empty"),
        ("- {name: a, key: SECRET, models: [Qwen/*]}", r"no pattern with `\*`"),
        ("- {name: a, key: SECRET, models: *}", 'quote a plain one, as in "\\*"'),
        ("- {name: a, key: SECRET, share_cache: true}", "share_cache takes a name"),
        ("- {name: a, key: SECRET SECRET}", "key"),
        ("- {name: a, key: *SECRET}", "alias"),
        ("- {name: a, key: !SECRET }", "tag"),
        ("- {name: a, key: !SECRET!b }", "tag"),
        ("- name: a\n  key: ${KEY}", r"line 2: Baton does not fill in \${KEY}"),
        ("- {name: a, key: ${KEY}}", "does not fill in"),
        ("- {name: a, key: $SECRET}", "does not fill in"),
        ("- name: a\n  key: {{ SECRET }}", "template"),
        ("- {name: a, key: SECRET}\n- {name: b, key: SECRET}", "line 2: an earlier entry"),
        ("- {name: a, key: SECRET, key: b}", "twice"),
        ("- {name: a, key: b, <<: SECRET}", "merging"),
        ("defaults: {models: [a]}\nkeys: [{name: a, key: SECRET}]", "line 1: no entry of `keys` uses this"),
        ("- {name: a, key: b}\n---\n- {name: c, key: SECRET}", "second document"),
        ("[" * 5000, "not YAML"),
        (LAUGHS, "aliases repeat"),
    ],
    ids=lambda value: value[:30],
)
def test_a_bad_file_is_told_where_without_being_quoted(text, cause):
    with pytest.raises(StartError, match=cause) as caught:
        parse(text)
    assert "SECRET" not in str(caught.value)


def test_a_damaged_file_loads_or_gets_a_message():
    rng, outcomes = random.Random(0), set()
    pieces = [
        *"*&!{}[]:,-?|>'\"\n\t\0 ",
        "<<: ",
        "!!set ",
        "!!int ",
        "!!null ",
        "!!map ",
        "!!merge ",
        "null",
        "1e99",
        "\n---\n",
    ]
    for _ in range(600):
        at = rng.randrange(len(MERGED))
        try:
            outcomes.add(type(parse(MERGED[:at] + rng.choice(pieces) + MERGED[at + rng.randrange(4) :])))
        except StartError:
            outcomes.add(StartError)
    assert outcomes == {list, StartError}
