"""What an operator sees: commands, logs, traces, and a real Prometheus."""

import json
import re
import secrets

from baton.common.network import free_ports
from harness.cluster import MODEL, Api
from harness.programs import run, serving
from harness.requests import WEATHER, chat, complete, random_tokens, saying
from tests.deploy.queries import ALERTS, JOB, alert_rules, all_queries, selectors


def test_status_request_and_doctor(cluster, handing_off):
    request_id = handing_off.post(complete()).headers["X-Request-Id"]
    assert re.search(r"generation-1 +ready .* dynamic \d", run("baton", "status", "--url", cluster.url))
    assert len(json.loads(run("baton", "status", "--json", "--url", cluster.url))["routers"]) == 3
    timeline = run("baton", "request", request_id, "--url", handing_off.url)
    assert re.search(r"prefilling +context-0.*transferring.*generating +generation-", timeline, re.DOTALL)
    moved = r"tokens moved from context-0 to generation-\d over \w+/\w+ \(.*\), at [\d.]+ [MG]B/s"
    assert len(re.findall(moved, run("baton", "doctor", "--url", cluster.url))) == 2


def test_bench_measures_it(cluster, tmp_path):
    flags = ["--workload=short", "--rates=2", "--requests=2", f"--output={tmp_path / 'bench.json'}"]
    run("baton", "bench", "--url", cluster.url, *flags, timeout=600)
    (only,) = json.loads((tmp_path / "bench.json").read_text())["runs"]
    assert [outcome["output_tokens"] for outcome in only["outcomes"]] == [96, 96]


def test_the_log_has_status_lines_and_neither_prompts_nor_vllms_flood(cluster):
    cluster.post(complete("an unusual phrase", max_tokens=40, ignore_eos=True))
    cluster.http.post("/v1/completions", json=complete("an unusual phrase", temperature=-1))
    cluster.post(chat("Call", tools=[WEATHER | {"function": {"name": "f"}}], **saying("<tool_call>{unusual")))
    cluster.http.post("/v1/messages", json=chat("Hi", model=MODEL, tools=[{"name": "f", "input_schema": "unusual"}]))
    log = cluster.server.log.read_text()
    assert "vLLM reports JSONDecodeError" in log
    assert re.search(r"generation-\d: Running 1, waiting 0\. Cache usage dynamic [\d.]+ MB, ram .*, disk .*\n", log)
    assert "unusual" not in log
    start = log.partition("Baton is ready")[0].splitlines()
    progress = [line for line in start if re.search(r"Starting for \d+ s: \w", line)]
    assert len(start) - len(progress) < 12


def test_a_dynamic_cache_takes_the_memory_that_it_reports_before_it_is_used(cluster):
    huge_pages_in_part = 30 * (4 << 20)  # at either end of each layer's blocks

    def resident(worker):
        maps = cluster.engine(worker["id"]).memory_maps(grouped=False)
        return min(maps, key=lambda each: abs(each.size - worker["kv_total_bytes"])).rss

    for worker in cluster.workers().values():
        committed = worker["kv_committed_bytes"]
        assert 2048 * worker["kv_total_bytes"] / worker["kv_total_tokens"] <= committed < worker["kv_total_bytes"]
        cluster.wait_until(
            lambda worker=worker: resident(worker) >= worker["kv_committed_bytes"], "it is committed", 30
        )
        assert resident(worker) <= committed + huge_pages_in_part
        assert cluster.metrics(worker["id"])["baton_kv_cache_committed_bytes"] == worker["kv_committed_bytes"]


def test_nothing_listens_beyond_loopback(cluster):
    sockets = [each for process in cluster.processes() for each in process.net_connections("tcp")]
    assert {each.laddr.ip.removeprefix("::ffff:") for each in sockets if each.status == "LISTEN"} == {"127.0.0.1"}


def test_one_trace_continues_the_callers(handing_off, collector):
    trace, parent = secrets.token_bytes(16), secrets.token_bytes(8)
    handing_off.post(complete(), traceparent=f"00-{trace.hex()}-{parent.hex()}-01")

    def spans():
        return {service: span for service, span in collector.spans if span.trace_id == trace}

    handing_off.wait_until(lambda: len(spans()) == 3, "each service has sent its span", 30)
    root = spans()["baton-router"]
    assert root.parent_span_id == parent
    assert {spans()[f"baton-{role}"].parent_span_id for role in ("context", "generation")} == {root.span_id}


def test_every_shipped_query_finds_its_series_in_prometheus_and_no_alert_is_due(cluster, handing_off, tmp_path):
    for each in (cluster, handing_off):
        each.post(complete(random_tokens(200)))
    cluster.http.post("/v1/completions", json=complete(n=10**6))
    urls = [handing_off.url, *(router.url for router in cluster.routers), *map(cluster.worker_url, cluster.workers())]
    job = {"job_name": JOB, "static_configs": [{"targets": [url.removeprefix("http://") for url in urls]}]}
    config = {"global": {"scrape_interval": "3s"}, "rule_files": [str(ALERTS)], "scrape_configs": [job]}
    (tmp_path / "config.yaml").write_text(json.dumps(config))
    address = f"127.0.0.1:{free_ports(1)[0]}"
    flags = [f"--config.file={tmp_path}/config.yaml", f"--storage.tsdb.path={tmp_path}/data"]
    with serving(tmp_path / "log", "prometheus", *flags, f"--web.listen-address={address}") as server:
        prometheus = Api(f"http://{address}")

        def query(text):
            return (
                prometheus.http.get("/api/v1/query", params={"query": text}).raise_for_status().json()["data"]["result"]
            )

        server.wait_until(lambda: "ready to receive" in server.log.read_text(), "Prometheus is ready")
        server.wait_until(lambda: len(query("up == 1")) == len(urls), "every service is scraped")
        wanted = [each for text in all_queries() for each in selectors(text) if '!~".*"' not in each]
        # Only a router with --await-model has that series.
        assert {each for each in wanted if not query(each)} == {"baton_awaited_model_in_use"}
        assert sum(bool(query(text)) for text in all_queries()) > 10
        assert [rule["alert"] for rule in alert_rules() if query(rule["expr"])] == []
        assert len(query("vllm:num_requests_running")) == 3
