"""`python -m benchmarks.lone_prompt`: the first token of one long prompt, with and without borrowed cores."""

import argparse
import contextlib
import random
import signal
import statistics
import time

import httpx

from benchmarks.goodput.settings import Settings
from benchmarks.goodput.setup import Setup, add_setup_arguments, setup_from
from benchmarks.goodput.systems import running

LENGTHS, TURNS = (1200, 2100), 3
SYSTEMS = {"baton": Settings(), "baton-own-cores": Settings(), "vllm": Settings(in_process=True)}


def first_token_seconds(url: str, setup: Setup, tokens: int) -> float:
    body = {"model": setup.model, "prompt": random.choices(range(1000, 9000), k=tokens), "max_tokens": 1}
    began = time.monotonic()
    httpx.post(f"{url}/v1/completions", json=body, timeout=300, trust_env=False).raise_for_status()
    return time.monotonic() - began


def measure(setup: Setup) -> None:
    """The systems take turns, and each is paused during the others'."""
    samples = {(name, tokens): [] for name in SYSTEMS for tokens in LENGTHS}
    with contextlib.ExitStack() as stack:
        systems = {}
        for name, settings in SYSTEMS.items():
            systems[name] = stack.enter_context(running(name, settings, setup))
            first_token_seconds(systems[name].url, setup, 600)
            systems[name].pause()
        for _ in range(TURNS):
            for name, system in systems.items():
                with system.resumed():
                    for tokens in LENGTHS:
                        samples[name, tokens].append(first_token_seconds(system.url, setup, tokens))
    print(f"| tokens | {' | '.join(SYSTEMS)} |\n{'| --- ' * (1 + len(SYSTEMS))}|")
    for tokens in LENGTHS:
        ours, *others = (statistics.median(samples[name, tokens]) for name in SYSTEMS)
        cells = (f"{each:.2f} s (ours is {ours / each:.2f})" for each in others)
        print(f"| {tokens} | {ours:.2f} s | {' | '.join(cells)} |")


if __name__ == "__main__":
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # only an orderly exit stops the servers
    parser = argparse.ArgumentParser(description=__doc__)
    add_setup_arguments(parser)
    measure(setup_from(parser.parse_args()))
