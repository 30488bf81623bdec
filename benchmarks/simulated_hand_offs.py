"""`python -m benchmarks.simulated_hand_offs`: `--disaggregate always` over the default, on two simulated cores."""

from statistics import mean

from baton.scheduling.cost import CostModel
from benchmarks.simulated_goodput import cluster
from benchmarks.simulated_load import closed_loop

# Measured for SmolLM2-135M in float32, on one core of an AMD Zen 3.
COST = CostModel(
    step=0.042,
    prefill_token=3.1e-3,
    prefill_attention=1.1e-6,
    decode_stream=4e-3,
    decode_context_token=8e-6,
    transfer_token=3e-5,
)
LENGTHS, CLIENTS, SEEDS = ((200, 64), (200, 128), (1000, 128)), (2, 4, 8, 16, 32), range(3)


def tokens_per_second(fleet: str, lengths: tuple[int, int], clients: int) -> float:
    return mean(closed_loop(cluster(fleet, seed, COST), *lengths, clients) for seed in SEEDS)


def main() -> None:
    print(f"| tokens in, out | {' | '.join(map(str, CLIENTS))} |\n|{' --- |' * (len(CLIENTS) + 1)}")
    for lengths in LENGTHS:
        cells = [f"{lengths[0]:,}, {lengths[1]}"]
        for clients in CLIENTS:
            always, auto = (tokens_per_second(fleet, lengths, clients) for fleet in ("always", "auto"))
            cells.append(f"{always / auto:.2f}")
        print(f"| {' | '.join(cells)} |")


if __name__ == "__main__":
    main()
