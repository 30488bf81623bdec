"""vLLM's model worker, made to name its weights, to mix adapters and to continue token logs.

The V2 runner needs no help: it is given a new request's output tokens, and derives each draw from the position.
"""

import copy
import functools
from typing import Any

import torch
from vllm.distributed.kv_transfer import get_kv_transfer_group
from vllm.utils.torch_utils import set_random_seed
from vllm.v1.worker.gpu_worker import Worker

from baton.engine.jobs.choices import EARLIER_TOKENS
from baton.engine.kv.connector_config import nixl_and_tiers
from baton.engine.model.loaded_weights import LoadedWeights, naming_weights
from baton.engine.model.mixing import Mixer
from baton.engine.platform.hooks import hook, hooks_by_call
from baton.v1.types_pb2 import Adapter


class MixingWorker(Worker):
    """All that a pooling model needs."""

    @hook
    def load_model(self, *, load_dummy_weights: bool = False) -> None:
        with naming_weights(self.vllm_config, self._models) as self._weights:
            super().load_model(load_dummy_weights=load_dummy_weights)
        if self.lora_config:
            manager = self.model_runner.lora_manager
            read = manager._load_adapter
            # On a CPU its tensors would stay mapped from the file, and change with it.
            manager._load_adapter = lambda request: copy.deepcopy(read(request))

    def _models(self) -> list[Any]:
        draft = self.get_draft_model() if self.speculative_config else None
        return [self.get_model(), *([] if draft is None else [draft])]

    def loaded_weights(self) -> LoadedWeights:
        return self._weights

    def reseed(self, seed: int) -> None:
        """Every rank samples, so all must get the same one."""
        set_random_seed(seed)

    @functools.cached_property
    def _mixer(self) -> Mixer:
        return Mixer(self.model_runner.lora_manager, self.device)

    def begin_mix(self, adapter: bytes) -> None:
        self._mixer.begin(Adapter.FromString(adapter))

    def mix_outcome(self, engine_id: int) -> tuple[int, str] | None:
        return self._mixer.outcome(engine_id)

    def drop_mix(self, engine_id: int) -> None:
        self._mixer.drop(engine_id)

    def hooks(self) -> dict[str, bool]:
        return hooks_by_call(self)


class ContinuingWorker(MixingWorker):
    @hook
    def init_device(self) -> None:
        super().init_device()
        if not self.use_v2_model_runner:
            self.model_runner.requests = _ContinuingStates(self.model_runner)

    @hook
    def execute_model(self, scheduler_output: Any) -> Any:
        if self.use_v2_model_runner and scheduler_output.kv_connector_metadata is not None:
            # Waits for the stores that still read freed blocks. That runner would first clear or copy over them.
            get_kv_transfer_group().handle_preemptions(scheduler_output.kv_connector_metadata)
        resumed = scheduler_output.scheduled_cached_reqs
        if resumed.resumed_req_ids and not self.use_v2_model_runner:
            # A token that was on its way when its request was preempted is dropped, but it has used a draw.
            for request_id, output_tokens in zip(resumed.req_ids, resumed.num_output_tokens, strict=True):
                if request_id in resumed.resumed_req_ids:
                    self.model_runner.requests.place_generator(request_id, output_tokens)
        return super().execute_model(scheduler_output)

    @hook
    def sample_tokens(self, grammar_output: Any) -> Any:
        """A partial prefill's sample is discarded, so it must not use a seeded request's draw.

        The V1 runner would rewind the generator instead, by a call that only CUDA has.
        """
        if self.use_v2_model_runner:
            return super().sample_tokens(grammar_output)
        generators, discarded = self.model_runner.input_batch.generators, self.model_runner.discard_request_mask.np
        withheld = {row: generators.pop(row) for row in list(generators) if discarded[row]}
        try:
            return super().sample_tokens(grammar_output)
        finally:
            generators.update(withheld)

    def connect_peer(self, endpoint: bytes) -> None:
        _nixl().connect(endpoint)

    def attention_backend(self) -> str:
        return str(_nixl().connector_worker.backend_name)

    def hooks(self) -> dict[str, bool]:
        states = [] if self.use_v2_model_runner else [self.model_runner.requests]
        return hooks_by_call(self, _nixl(), *states)


def _nixl() -> Any:
    return nixl_and_tiers(get_kv_transfer_group())[0]


class _ContinuingStates(dict[str, Any]):
    """The V1 runner's request states. It stores each one here before it reads any of its fields."""

    def __init__(self, runner: Any) -> None:
        super().__init__()
        self._runner = runner

    @hook
    def __setitem__(self, request_id: str, state: Any) -> None:
        earlier = (state.sampling_params.extra_args or {}).get(EARLIER_TOKENS, ())
        state.output_token_ids.extend(earlier)
        super().__setitem__(request_id, state)
        self.place_generator(request_id, len(earlier))

    def place_generator(self, request_id: str, output_tokens: int) -> None:
        """Puts a seeded request's random stream where it stands after that many tokens."""
        state = self[request_id]
        if state.generator is not None:
            state.generator.manual_seed(state.sampling_params.seed)
            if output_tokens:
                self._skip_draws(state.generator, output_tokens)

    def _skip_draws(self, generator: Any, count: int) -> None:
        sampler, device = self._runner.sampler.topk_topp_sampler, self._runner.device
        if sampler.forward == sampler.forward_cpu and not sampler.use_fp64_gumbel:
            torch.randint(0, 2**31, (count,), generator=generator)  # one such seed is all that it draws for a token
            return
        logits = torch.zeros(1, self._runner.input_batch.vocab_size, device=device)
        for _ in range(1 if device.type == "cuda" else count):
            sampler.forward_native(logits, {0: generator}, None, None)
        if device.type == "cuda":
            generator.set_offset(generator.get_offset() * count)
