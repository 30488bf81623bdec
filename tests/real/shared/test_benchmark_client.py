"""vLLM's own benchmark, as those who weigh Baton run it."""

from harness.cluster import MODEL
from harness.vllm_bench import vllm_bench


def test_vllms_benchmark_reads_every_stream_of_a_loaded_cluster(cluster):
    """All arrive at once, so the last wait long for a first token. Each brings latency targets of its own."""
    result = vllm_bench(
        cluster.url, MODEL, 200, 4, 16, "--header", "x-llm-d-slo-ttft-ms=3000", "x-llm-d-slo-tpot-ms=200"
    )
    assert (result["completed"], result["failed"], result["total_output_tokens"]) == (16, 0, 16 * 4)
