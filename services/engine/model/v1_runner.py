"""Makes vLLM's V1 model runner continue a token log exactly. CPUs use that runner, as they have no Triton.

The V2 runner needs none of this: it is given a new request's output tokens, and derives each draw from the position.
"""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch

from baton.engine.jobs.choices import EARLIER_TOKENS
from baton.engine.platform.hooks import hook


class V1Requests(dict[str, Any]):
    """The runner's request states, by id. It stores each one here before it reads any of its fields."""

    def __init__(self, runner: Any) -> None:
        super().__init__()
        self._runner = runner

    @hook
    def __setitem__(self, request_id: str, state: Any) -> None:
        earlier = (state.sampling_params.extra_args or {}).get(EARLIER_TOKENS, ())
        state.output_token_ids.extend(earlier)
        super().__setitem__(request_id, state)
        self._seek_generator(request_id, len(earlier))

    def rewind_resumed(self, scheduled: Any) -> None:
        """A token that was on its way when its request was preempted is dropped, but it has used a draw."""
        if scheduled.resumed_req_ids:
            for request_id, output_tokens in zip(scheduled.req_ids, scheduled.num_output_tokens, strict=True):
                if request_id in scheduled.resumed_req_ids:
                    self._seek_generator(request_id, output_tokens)

    @contextlib.contextmanager
    def without_draws_for_partial_prefills(self) -> Iterator[None]:
        """A partial prefill's sample is discarded. The runner would undo its draw with a call that only CUDA has."""
        generators, discarded = self._runner.input_batch.generators, self._runner.discard_request_mask.np
        withheld = {row: generators.pop(row) for row in list(generators) if discarded[row]}
        try:
            yield
        finally:
            generators.update(withheld)

    def _seek_generator(self, request_id: str, output_tokens: int) -> None:
        """Puts a seeded request's random stream where it stands after that many tokens."""
        state = self[request_id]
        if state.generator is not None:
            state.generator.manual_seed(state.sampling_params.seed)
            if output_tokens:
                self._skip_draws(state.generator, output_tokens)

    def _skip_draws(self, generator: torch.Generator, count: int) -> None:
        sampler, device = self._runner.sampler.topk_topp_sampler, self._runner.device
        if sampler.forward == sampler.forward_cpu and not sampler.use_fp64_gumbel:
            torch.randint(0, 2**31, (count,), generator=generator)  # one such seed is all that it draws for a token
            return
        logits = torch.zeros(1, self._runner.input_batch.vocab_size, device=device)
        for _ in range(1 if device.type == "cuda" else count):
            sampler.forward_native(logits, {0: generator}, None, None)
        if device.type == "cuda":
            generator.set_offset(generator.get_offset() * count)
