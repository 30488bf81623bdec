"""The alerts, the dashboard and their manual, against promtool and the services' own registries."""

import json
import re
from pathlib import Path

import pytest
import yaml

from baton.common.metrics import VLLM_REQUEST_HISTOGRAMS, VLLM_REQUEST_SERIES
from baton.router.metrics import RouterMetrics
from baton.worker.metrics import WorkerMetrics
from harness.programs import ROOT, run
from tests.deploy.queries import ALERTS, alert_rules, all_queries, assert_results, dashboard_panels, selectors

ALERT_CASES = Path(__file__).with_name("alert-cases.yaml")
SUFFIXES = {"gauge": [""], "counter": ["_total"], "histogram": ["_bucket", "_sum", "_count"]}


def families() -> dict[str, str]:
    """The type of each of Baton's metrics, by name."""
    collected = [*RouterMetrics().registry.collect(), *WorkerMetrics("context", "model").registry.collect()]
    return {family.name: family.type for family in collected if family.name.startswith("baton_")}


def test_alerts_fire_when_they_should_and_not_otherwise():
    assert "SUCCESS" in run("promtool", "test", "rules", ALERT_CASES)


def test_every_alert_is_tested_firing_and_silent():
    cases = [case for test in yaml.safe_load(ALERT_CASES.read_text())["tests"] for case in test["alert_rule_test"]]
    assert {(case["alertname"], "exp_alerts" in case) for case in cases} == {
        (rule["alert"], fires) for rule in alert_rules() for fires in (True, False)
    }


def test_every_query_parses(tmp_path):
    rules = [{"record": f"query_{index}", "expr": query} for index, query in enumerate(all_queries())]
    (tmp_path / "rules.yaml").write_text(json.dumps({"groups": [{"name": "queries", "rules": rules}]}))
    assert f"{len(rules)} rules found" in run("promtool", "check", "rules", tmp_path / "rules.yaml")


def test_selectors_are_told_from_the_rest_of_a_query():
    query = 'sum by (job) (rate(a_total{b=~"c|d"}[5m])) / on (job) group_left () max(vllm:e > 0.1) unless f'
    assert selectors(query) == ['a_total{b=~"c|d"}', "vllm:e", "f"]
    assert selectors('label_replace(a{b="c", d="e"}, "f", "$1", "g", "(.*)")') == ['a{b="c", d="e"}']


def test_every_query_names_series_that_the_services_define():
    defined = {name + suffix for name, kind in families().items() for suffix in SUFFIXES[kind]}
    defined |= {f"vllm:{name}_bucket" for name in VLLM_REQUEST_HISTOGRAMS}
    defined |= {f"vllm:{name}_total" for name in VLLM_REQUEST_SERIES if name not in VLLM_REQUEST_HISTOGRAMS}
    named = {selector.partition("{")[0] for query in all_queries() for selector in selectors(query)}
    assert named and named <= defined


def test_the_dashboard_keeps_embeddings_out_of_chat_latency():
    series = {}
    for model, tokens, within_a_second in (("chat", "0+9x5", "0x5"), ("embed", "0x5", "0+60x5")):
        labels = f'job="baton", model_name="{model}"'
        series[f"vllm:generation_tokens_total{{{labels}}}"] = tokens
        for name in ("time_to_first_token", "e2e_request_latency"):
            for bound, values in (("1", within_a_second), ("3", "0+60x5"), ("+Inf", "0+60x5")):
                series[f'vllm:{name}_seconds_bucket{{{labels}, le="{bound}"}}'] = values
    panels = dashboard_panels()
    assert_results(series, panels["Time to first token"][0]["expr"], {"{}": 2}, 5)
    assert_results(series, panels["Time to embed or score"][0]["expr"], {"{}": 0.5}, 5)


@pytest.mark.parametrize(("model", "running"), [("chat", 1), ("embed", 10), (".*", 111)])
def test_the_dashboards_model_selects_workers_by_their_source(model, running):
    series = {}
    for name, requests in (("chat", 1), ("embed", 10)):
        series[f'baton_model_info{{job="baton", instance="router", model="{name}", source="org/{name}"}}'] = "1"
        series[f'baton_worker_info{{job="baton", instance="{name}", model="org/{name}"}}'] = "1"
        series[f'baton_running_requests{{job="baton", instance="{name}", role="context"}}'] = str(requests)
    if model == ".*":  # a worker that no router reports is still shown
        series['baton_running_requests{job="baton", instance="lone", role="context"}'] = "100"
    assert_results(series, dashboard_panels(model)["Running and waiting"][0]["expr"], {'{role="context"}': running}, 0)


def test_the_manual_lists_every_series_and_alert():
    manual = (ROOT / "docs/metrics.md").read_text()
    assert set(re.findall(r"(?:^\||,) `(baton_\w+)`", manual, re.MULTILINE)) == {
        f"{name}_total" if kind == "counter" else name for name, kind in families().items()
    }
    assert set(re.findall(r"^\| `(Baton\w+)`", manual, re.MULTILINE)) == {rule["alert"] for rule in alert_rules()}
    assert str(ALERTS.relative_to(ROOT)) in manual
