"""What the autoscalers' queries make of a queue in the routers, by promtool."""

import pytest

from baton.cli.main import parse
from harness.programs import ProgramFailed
from tests.deploy.chart import FURTHER_MODELS, GPU_8B, render
from tests.deploy.queries import JOB, adapter_queries, assert_results

CHAT, EMBED = "Qwen/Qwen3-8B", "intfloat/e5-small-v2"


def router(job: str, instance: str, model: str, source: str, queued: int) -> dict[str, str]:
    labels = f'job="{job}", instance="{instance}", model="{model}"'
    return {
        f"baton_model_queued_requests{{{labels}}}": f"{queued}x5",
        f'baton_model_info{{{labels}, source="{source}"}}': "1x5",
    }


def worker(job: str, instance: str, role: str, model: str) -> dict[str, str]:
    return {f'baton_worker_info{{job="{job}", instance="{instance}", role="{role}", model="{model}"}}': "1x5"}


# The first model is served under another name and has two versions, and another cluster has a queue too.
SERIES = {
    **router(JOB, "router-0", "chat", CHAT, 10),
    **router(JOB, "router-0", "chat", "the version before", 10),
    **router(JOB, "router-1", "chat", CHAT, 8),
    **router(JOB, "router-0", EMBED, EMBED, 3),
    **router("other", "router-0", "chat", CHAT, 100),
    **worker(JOB, "context-0", "context", CHAT),
    **worker(JOB, "generation-0", "generation", CHAT),
    **worker(JOB, "generation-1", "generation", CHAT),
    **worker(JOB, "embed-0", "generation", EMBED),
    **worker("other", "generation-0", "generation", CHAT),
}


@pytest.mark.parametrize(("values", "queues"), [(GPU_8B, [18, 18]), (FURTHER_MODELS, [3])], ids=["first", "further"])
def test_keda_reads_the_queue_of_each_deployments_own_model(values, queues):
    scalers = render(values, autoscaler={"job": JOB}).all("ScaledObject")
    for scaler, queued in zip(scalers, queues, strict=True):
        _, trigger = scaler["spec"]["triggers"]
        assert (trigger["metricType"], trigger["metadata"]["threshold"]) == ("AverageValue", "4")
        assert_results(SERIES, trigger["metadata"]["query"], {"{}": queued}, minute=5)


def test_a_model_scales_to_zero_and_the_routers_await_it():
    flags = ["--hf-overrides", """{"it's": 1, "b": 2}"""]
    model = {"name": "embed", "model": EMBED, "modelArgs": flags}
    model["generation"] = {"autoscaling": {"enabled": True, "minReplicas": 0}}
    release = render(models=[model], autoscaler={"job": JOB})
    (scaler,) = (each["spec"] for each in release.all("ScaledObject"))
    assert (scaler["minReplicaCount"], scaler["cooldownPeriod"]) == (0, 600)
    of_workers, _, in_use = (trigger["metadata"] for trigger in scaler["triggers"])
    assert of_workers["ignoreNullValues"] == "true"
    series = {
        f'baton_awaited_model_in_use{{job="{JOB}", instance="{router}", source="{source}"}}': values
        for router, source, values in ((0, EMBED, "0 0"), (1, EMBED, "0 1"), (1, CHAT, "1 1"))
    }
    for minute in (0, 1):
        assert_results(series, in_use["query"], {"{}": minute}, minute)

    pods = {each["metadata"]["name"]: each["spec"]["template"]["spec"] for each in release.all("Deployment")}
    router, worker = (
        next(pod["containers"][0]["args"] for name, pod in pods.items() if name.endswith(end))
        for end in ("-router", "-embed-gen")
    )
    (awaited,) = parse(["router", *(each for each in router if each.startswith("--await-model"))]).await_model
    assert (awaited.model, awaited.flags) == (EMBED, tuple(flags))
    assert f"--rollout={awaited.rollout}" in worker


@pytest.mark.parametrize(("role", "kind"), [("generation", "hpa"), ("router", "keda")])
def test_only_keda_scales_to_zero_and_only_workers(role, kind):
    with pytest.raises(ProgramFailed, match="minReplicas may be 0 only for workers"):
        render(**{role: {"autoscaling": {"enabled": True, "minReplicas": 0}}}, autoscaler={"kind": kind, "job": JOB})


def test_the_adapter_shares_the_queue_among_the_pods_of_a_role():
    (query,) = (query for query in adapter_queries() if "queued_requests" in query)
    shares = {"context-0": 18, "generation-0": 9, "generation-1": 9, "embed-0": 3}
    assert_results(SERIES, query, {f'{{instance="{pod}"}}': share for pod, share in shares.items()}, minute=5)


def test_an_hpa_scales_on_the_queue_too():
    scaling = {"autoscaling": {"enabled": True, "queueTarget": 1.5}}
    (autoscaler,) = render(generation=scaling, autoscaler={"kind": "hpa"}).all("HorizontalPodAutoscaler")
    metrics = [metric["pods"] for metric in autoscaler["spec"]["metrics"]]
    assert {each["metric"]["name"]: each["target"]["averageValue"] for each in metrics} == {
        "baton_kv_cache_usage": "700m",
        "baton_queued_requests_per_worker": "1500m",
    }
