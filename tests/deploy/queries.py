"""Every PromQL query that deploy/ ships."""

import json
import re
import tempfile

import yaml

from baton.common.settings import DEFAULT_MODEL
from harness.programs import DEPLOY, run
from tests.deploy.chart import CHART, GPU_8B, render

ALERTS = CHART / "files/alerts.yaml"
JOB = "baton"


def alert_rules() -> list[dict]:
    return [rule for group in yaml.safe_load(ALERTS.read_text())["groups"] for rule in group["rules"]]


def dashboard_panels(model: str = ".*") -> dict[str, list[dict]]:
    """The panels' queries and legends by title, with Grafana's variables filled in."""
    dashboard = (CHART / "files/dashboard.json").read_text().replace("$job", JOB).replace("$__rate_interval", "5m")
    panels = json.loads(dashboard.replace("$model", model))["panels"]
    return {panel["title"]: panel["targets"] for panel in panels if "targets" in panel}


def dashboard_targets() -> list[dict]:
    return [target for targets in dashboard_panels().values() for target in targets]


def keda_queries() -> list[str]:
    scalers = render(GPU_8B, model=DEFAULT_MODEL, autoscaler={"job": JOB}).all("ScaledObject")
    return [trigger["metadata"]["query"] for scaler in scalers for trigger in scaler["spec"]["triggers"]]


def adapter_queries() -> list[str]:
    rules = yaml.safe_load((DEPLOY / "examples/prometheus-adapter.yaml").read_text())["rules"]["custom"]
    return [
        rule["metricsQuery"].replace("<<.GroupBy>>", "instance").replace("<<.LabelMatchers>>", f'job="{JOB}"')
        for rule in rules
    ]


def all_queries() -> list[str]:
    return [item["expr"] for item in alert_rules() + dashboard_targets()] + keda_queries() + adapter_queries()


def selectors(query: str) -> list[str]:
    """The series that a query reads, each with its label matchers."""
    bare = re.sub(r'\b(by|on|group_left)\s*\([^)]*\)|\[\w+\]|\b(unless|and|or)\b|,\s+"[^"]*"', " ", query)
    return re.findall(r"\b[a-zA-Z_][\w:]*+(?!\s*\()(?:\{[^}]*\})?", bare)


def assert_results(series: dict[str, str], query: str, results: dict[str, float], minute: int) -> None:
    """`series` have a value for each minute, in promtool's notation, and the alerts run on them."""
    expected = [{"labels": labels, "value": value} for labels, value in results.items()]
    case = {
        "interval": "1m",
        "input_series": [{"series": name, "values": values} for name, values in series.items()],
        "promql_expr_test": [{"expr": query, "eval_time": f"{minute}m", "exp_samples": expected}],
    }
    with tempfile.NamedTemporaryFile("w") as file:
        json.dump({"rule_files": [str(ALERTS)], "evaluation_interval": "1m", "tests": [case]}, file)
        file.flush()
        assert "SUCCESS" in run("promtool", "test", "rules", file.name)
