"""What the simulator predicts for a run, from the costs that the cluster has measured before it."""

from baton.bench.load import Run
from baton.bench.outcome import Outcome
from baton.bench.schedule import Arrival, Schedule
from baton.scheduling.views import Policy
from baton.simulate.cluster import Cluster
from baton.simulate.measured import load_profile
from baton.simulate.request import Job
from benchmarks.simulated_load import offer


def predict(url: str, schedule: Schedule) -> Run:
    """For `baton up` on two cores, which has one worker of each role. Run a burst first: idle costs are too low."""
    profile = load_profile(url)
    cluster = Cluster(profile, 1, 1, Policy(), block_size=profile.generation.block_size, seed=schedule.seed)
    outcomes = map(_outcome, schedule.arrivals, offer(cluster, schedule))
    return Run(schedule.workload, schedule.rate, schedule.seed, list(outcomes))


def _outcome(arrival: Arrival, job: Job) -> Outcome:
    """The simulator keeps only a stream's longest gap, so the others get equal parts of the remaining time."""
    other_gaps = job.request.output_tokens - 2
    other_gap = (job.finished_at - job.first_token_at - job.longest_gap) / other_gaps
    return Outcome(
        arrival.request.prompt_tokens,
        sent_seconds=round(job.arrived_at, 3),
        first_token_seconds=round(job.first_token_seconds, 3),
        total_seconds=round(job.finished_at - job.arrived_at, 3),
        gaps_seconds=[[round(job.longest_gap, 3), *[round(other_gap, 3)] * other_gaps]],
        output_tokens=job.request.output_tokens,
        server_prompt_tokens=job.request.prompt_tokens,
        cached_tokens=job.cached_tokens,
    )
