"""`python -m benchmarks.simulated_groups`: predicts how three layouts of 16 GPUs serve a large mixture of experts."""

import argparse
import itertools
import random
from statistics import mean

from baton.scheduling.cost import CostModel
from baton.scheduling.views import Policy
from baton.simulate.cluster import Cluster
from baton.simulate.profile import Profile, WorkerProfile
from baton.simulate.request import Job, Request
from baton.simulate.targets import Targets

FIRST_TOKEN_TARGET, GAP_TARGET = 2.0, 0.1
PROMPT_TOKENS, OUTPUT_TOKENS = (500, 3500), (250, 750)
NODE_GPUS, BLOCK_SIZE = 8, 64
# The ranks in a group, the context workers among the 16, and whether every request is handed off.
LAYOUTS = {
    "one group of 16": (16, 0, False),
    "two groups of 8": (8, 0, False),
    "8 context + 8 generation, `auto`": (8, 8, False),
    "the same, `always`": (8, 8, True),
}


def deepseek_estimate(ranks: int) -> Profile:
    """DeepSeek-V3 with FP8 weights, in groups of H200s. From its shape, data-sheet numbers and assumed efficiencies."""
    layers, expert_layers, width, heads, latent_width = 61, 58, 7168, 128, 576
    all_experts, chosen_experts = 256, 8
    expert_parameters = expert_layers * all_experts * 3 * width * 2048
    other_parameters = 671e9 - expert_parameters  # every rank has a copy of these
    flops, memory_bytes_per_second = 0.5 * 989e12, 0.7 * 4.8e12
    nvlink_bytes_per_second, network_bytes_per_second = 0.8 * 450e9, 0.8 * 400e9 / 8

    weight_bytes, token_bytes = other_parameters + expert_parameters / ranks, 2 * layers * latent_width
    copy_bytes = expert_layers * width * (1 + 2)  # a token goes to an expert in FP8, and comes back in bf16
    sending = copy_bytes * (chosen_experts / nvlink_bytes_per_second + (ranks > NODE_GPUS) / network_bytes_per_second)
    peer_token = 2 * expert_parameters * chosen_experts / all_experts / ranks / flops
    own_token = 2 * other_parameters / flops + sending + peer_token
    cost = CostModel(
        step=weight_bytes / memory_bytes_per_second,
        prefill_token=own_token,
        prefill_attention=2 * layers * heads * (192 + 128) / flops,
        decode_stream=own_token,
        decode_context_token=2 * layers * heads * (latent_width + 512) / flops,
        transfer_token=token_bytes / network_bytes_per_second,
        peer_token=peer_token,
    )
    kv_tokens = int((0.9 * 141e9 - weight_bytes) / token_bytes)
    worker = WorkerProfile(cost, GAP_TARGET, BLOCK_SIZE, kv_tokens, 256, token_bytes, noise=0.05, group_size=ranks)
    return Profile("an estimate", worker, worker, overlaps_transfers=True)


def serve(layout: str, rate: float, seconds: float) -> list[Job]:
    """The requests that arrive in the middle third of the time, when the load is steady."""
    ranks, context, always = LAYOUTS[layout]
    rng = random.Random(0)
    arrivals = itertools.accumulate(rng.expovariate(rate) for _ in range(int(rate * seconds)))
    requests = [Request(at, rng.randint(*PROMPT_TOKENS), rng.randint(*OUTPUT_TOKENS)) for at in arrivals]
    policy = Policy(always, FIRST_TOKEN_TARGET)
    cluster = Cluster(deepseek_estimate(ranks), context, 16 - context, policy, block_size=BLOCK_SIZE)
    return [job for job in cluster.replay(requests) if seconds / 3 < job.arrived_at < 2 * seconds / 3]


def token_seconds(job: Job) -> float:
    return (job.finished_at - job.first_token_at) / (job.request.output_tokens - 1)


def describe(jobs: list[Job]) -> str:
    good = mean(map(Targets(CostModel(), FIRST_TOKEN_TARGET, GAP_TARGET).is_good, jobs))
    first_token, token = mean(job.first_token_seconds for job in jobs), mean(map(token_seconds, jobs))
    handed_off = mean(bool(job.plan.context) for job in jobs)
    return f"{good:.0%} | {first_token:.2f} s | {1000 * token:.0f} ms | {handed_off:.0%}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rates", type=float, nargs="+", default=[8, 16, 20], help="requests/s")
    parser.add_argument("--seconds", type=float, default=120, help="of simulated arrivals (default: %(default)s)")
    args = parser.parse_args()
    print(f"| requests/s | layout | good | first token | time per token | handed off |\n|{' --- |' * 6}")
    for rate, layout in itertools.product(args.rates, LAYOUTS):
        print(f"| {rate:g} | {layout} | {describe(serve(layout, rate, args.seconds))} |", flush=True)


if __name__ == "__main__":
    main()
