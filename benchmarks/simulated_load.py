"""Offers a schedule of `baton bench` to a simulated cluster, as the load generator would."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from functools import partial

from baton.bench.schedule import Arrival, Schedule
from baton.simulate.cluster import Cluster
from baton.simulate.request import Job, Request

# What the default model's chat template adds once, and for each turn.
TEMPLATE_TOKENS, TURN_TEMPLATE_TOKENS = 3, 11

Piece = tuple[str, int]  # a name for some text, and how many of its first tokens


def offer(cluster: Cluster, schedule: Schedule) -> list[Job]:
    """Returns a job for each arrival. A chat's prompt is made when it is due, from its replies as far as they are."""
    block_size = cluster.fleet.usual_cache.block_size
    jobs: list[Job] = []
    turns: defaultdict[int, list[Job]] = defaultdict(list)

    def send(arrival: Arrival) -> None:
        sent = arrival.request
        if sent.conversation is None:
            jobs.append(
                cluster.submit(Request(arrival.seconds, sent.prompt_tokens, sent.output_tokens, (), sent.choices))
            )
            return
        system, *messages = sent.passages
        replies = [*map(cluster.quote, turns[sent.conversation]), sent.output_tokens]
        pieces = [(system.key, system.tokens + TEMPLATE_TOKENS)]
        for message, reply_tokens in zip(messages, replies, strict=True):
            pieces += [(message.key, message.tokens + TURN_TEMPLATE_TOKENS), (f"reply to {message.key}", reply_tokens)]
        prompt_tokens = sum(tokens for _, tokens in pieces[:-1])
        blocks = tuple(_block_hashes(pieces, block_size))
        jobs.append(cluster.submit(Request(arrival.seconds, prompt_tokens, sent.output_tokens, blocks)))
        turns[sent.conversation].append(jobs[-1])

    for arrival in schedule.arrivals:
        cluster.clock.call_at(arrival.seconds, partial(send, arrival))
    cluster.clock.run()
    return jobs


def _block_hashes(pieces: Sequence[Piece], block_size: int) -> Iterator[int]:
    start = 0
    for position, (name, tokens) in enumerate(pieces):
        for taken in range(block_size - start % block_size, tokens + 1, block_size):
            yield hash((*pieces[:position], (name, taken)))
        start += tokens
