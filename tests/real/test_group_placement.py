"""With its default policy, a router hands off to a group when the costs that real engines have measured say so."""

import contextlib
import uuid

import pytest

from harness.cluster import baton_up
from tests.device.answers import ask, prompt, request
from tests.support.tiny_models import build_model

pytestmark = pytest.mark.variant

FLAGS = "--dtype=float32", "--max-model-len=2048", "--max-num-seqs=64", "--kv-cache-cap=512MB"
LAYOUT = "--context=1", "--generation=1", "--generation-args=-dp 2", "--enable-expert-parallel"


def test_a_long_prompt_is_handed_off_once_it_would_stall_a_groups_streams(tmp_path):
    with baton_up(tmp_path, "--model", build_model("experts", tmp_path / "model"), *FLAGS, *LAYOUT) as cluster:

        def placed(tokens):
            record = ask(cluster, "", request(prompt(tokens), 100, cache_salt=uuid.uuid4().hex)).record
            return record["placement"], record["generation_workers"][0].rpartition("-dp")[0]

        assert placed(2) == ("local", "generation-0")
        with contextlib.ExitStack() as stack:
            streams = []  # a stream that is dropped closes its connection
            for index in range(4):
                body = request(prompt(20 + index), 2000, n=12, temperature=1)
                streams.append(stack.enter_context(cluster.stream(body))[1])
                next(streams[-1])
            assert placed(1900) == ("disaggregated", "generation-0")
