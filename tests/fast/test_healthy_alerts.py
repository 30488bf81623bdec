"""No alert fires on a healthy cluster: the services' own series, held for hours, under the shipped rules."""

import pytest
from prometheus_client.parser import text_string_to_metric_families

from harness.scripted import Script
from tests.deploy.queries import JOB, assert_results
from tests.support.stack import Stack, completion, until

pytestmark = pytest.mark.thorough

FIRING = 'count by (alertname) (ALERTS{alertstate="firing"})'
MINUTES = 90


async def scrape(stack, front) -> dict[str, float]:
    ports = [front.router.settings.port, *(each.worker.settings.http_port for each in stack.workers)]
    values = {}
    for port in ports:
        for family in text_string_to_metric_families((await front.http.get(f"http://127.0.0.1:{port}/metrics")).text):
            for sample in family.samples if family.type != "histogram" else ():
                labels = "".join(f', {name}="{value}"' for name, value in sample.labels.items())
                values[f'{sample.name}{{job="{JOB}", instance="{port}"{labels}}}'] = sample.value
    return values


def over_time(*stages: tuple[dict[str, float], int]) -> dict[str, str]:
    """Each scrape, for its number of minutes."""
    names = {name for values, _ in stages for name in values}
    return {
        name: " ".join(str(values.get(name, "stale")) for values, minutes in stages for _ in range(minutes))
        for name in names
    }


def assert_firing(series: dict[str, str], *alerts: str) -> None:
    ever = f"max_over_time(({FIRING})[{MINUTES}m:1m])"
    assert_results(series, ever, {f'{{alertname="{alert}"}}': 1 for alert in alerts}, minute=MINUTES)


@pytest.mark.parametrize("roles", [("context", "generation"), ("generation",), ("context",)], ids="+".join)
@pytest.mark.parametrize("mode", ["auto", "always"])
async def test_a_cluster_of_either_role_or_both(stack, roles, mode):
    for role in roles:
        await stack.add_worker(role)
    front = await stack.add_router(disaggregate=mode)
    idle = await scrape(stack, front)
    assert (await front.http.post("/v1/completions", json=completion())).status_code == 200
    await stack.wait_until_idle()
    assert_firing(over_time((idle, 30), (await scrape(stack, front), 60)))


async def test_a_pooling_worker_behind_a_router_without_redis():
    async with Stack(None) as stack:
        pooling = await stack.add_worker("generation", Script(pooling_tasks=("embed",), can_pin=False))
        front = await stack.add_router(workers=(f"127.0.0.1:{pooling.worker.settings.port}",))
        assert_firing(over_time((await scrape(stack, front), MINUTES)))


async def test_workers_that_are_slow_to_load_and_to_wake(stack):
    for role in ("context", "generation"):
        await stack.add_worker(role, sleep_idle_seconds=0.5)
    front = await stack.add_router()
    await until(lambda: [worker.state for worker in front.router.pool.fleet.workers.values()] == ["sleeping"] * 2)
    asleep = await scrape(stack, front)
    swapped = {'state="sleeping"': 'state="loading"', 'state="loading"': 'state="sleeping"'}
    loading = asleep | {
        name.replace(old, new): value for name, value in asleep.items() for old, new in swapped.items() if old in name
    }
    assert_firing(over_time((loading, 25), (asleep, 40), (loading, 20), (asleep, 5)))
    assert_firing(over_time((asleep, 40), (loading, 50)), "BatonModelNotLoading")


def test_a_few_requests_of_which_some_are_slow_and_one_fails():
    series = {
        'baton_requests_total{job="a", outcome="finished"}': f"0+1x{MINUTES}",
        'baton_requests_total{job="a", outcome="failed"}': "0x30 1x60",
        'baton_targets_missed_total{job="a", target="first_token"}': f"0+0.5x{MINUTES}",
        'baton_prompt_tokens_total{job="a"}': f"0+100x{MINUTES}",
        'baton_recomputed_tokens_total{job="a"}': "0x30 100x60",
        'baton_expired_handles_total{job="a"}': "0x30 1x60",
    }
    assert_firing(series)
