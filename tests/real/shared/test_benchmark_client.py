"""vLLM's own benchmark, as those who weigh Baton run it."""

import json
import sys

from harness.cluster import MODEL
from harness.programs import run


def test_vllms_benchmark_reads_every_stream_of_a_loaded_cluster(cluster, tmp_path):
    """All arrive at once, so the last wait long for a first token. Each brings latency targets of its own."""
    flags = [
        *(f"--base-url={cluster.url}", f"--model={MODEL}", "--dataset-name=random", "--ignore-eos"),
        *("--num-prompts=16", "--random-input-len=200", "--random-output-len=4"),
        *("--header", "x-llm-d-slo-ttft-ms=3000", "x-llm-d-slo-tpot-ms=200"),
        *("--save-result", f"--result-filename={tmp_path / 'result.json'}"),
    ]
    run(sys.executable, "-m", "vllm.entrypoints.cli.main", "bench", "serve", *flags, timeout=600)
    result = json.loads((tmp_path / "result.json").read_text())
    assert (result["completed"], result["failed"], result["total_output_tokens"]) == (16, 0, 16 * 4)
