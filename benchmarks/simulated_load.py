"""Offers load to a simulated cluster, as a benchmark's clients would."""

from collections.abc import Iterator, Sequence
from functools import partial

from baton.bench.schedule import Arrival, Schedule
from baton.simulate.cluster import Cluster
from baton.simulate.request import Job, Request

# What the default model's chat template adds once, and for each turn.
TEMPLATE_TOKENS, TURN_TEMPLATE_TOKENS = 3, 11

Piece = tuple[str, int]  # a name for some text, and how many of its first tokens


def offer(cluster: Cluster, schedule: Schedule) -> list[Job]:
    """Returns a job for each arrival. A chat's turn is made when it is due, with the last reply as far as it is."""
    block_size = cluster.fleet.usual_cache.block_size
    jobs: list[Job] = []
    last_turns: dict[int, tuple[Job, list[Piece]]] = {}

    def send(arrival: Arrival) -> None:
        sent = arrival.request
        if sent.conversation is None:
            jobs.append(
                cluster.submit(Request(arrival.seconds, sent.prompt_tokens, sent.output_tokens, (), sent.choices))
            )
            return
        system, message = sent.passages[0], sent.passages[-1]
        pieces = [(system.key, system.tokens + TEMPLATE_TOKENS)]
        if sent.conversation in last_turns:
            job, pieces = last_turns[sent.conversation]
            pieces = [*pieces, ("reply", cluster.quote(job))]
        pieces.append((message.key, message.tokens + TURN_TEMPLATE_TOKENS))
        prompt_tokens = sum(tokens for _, tokens in pieces)
        blocks = tuple(_block_hashes([*pieces, ("reply", sent.output_tokens)], block_size))
        jobs.append(cluster.submit(Request(arrival.seconds, prompt_tokens, sent.output_tokens, blocks)))
        last_turns[sent.conversation] = jobs[-1], pieces

    for arrival in schedule.arrivals:
        cluster.clock.call_at(arrival.seconds, partial(send, arrival))
    cluster.clock.run()
    return jobs


def closed_loop(cluster: Cluster, prompt_tokens: int, output_tokens: int, clients: int, rounds: int = 8) -> float:
    """Each client sends its next request as the last one ends. Returns the output tokens a second."""
    jobs: list[Job] = []

    def send(_: Job | None = None) -> None:
        if len(jobs) < clients * rounds:
            jobs.append(cluster.submit(Request(cluster.clock.now, prompt_tokens, output_tokens)))

    cluster.after_finish = send
    for _ in range(clients):
        send()
    cluster.clock.run()
    return len(jobs) * output_tokens / max(job.finished_at or 0.0 for job in jobs)


def _block_hashes(pieces: Sequence[Piece], block_size: int) -> Iterator[int]:
    start = 0
    for position, (name, tokens) in enumerate(pieces):
        for taken in range(block_size - start % block_size, tokens + 1, block_size):
            yield hash((*pieces[:position], (name, taken)))
        start += tokens
