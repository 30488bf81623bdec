"""vLLM's model worker, made to name its weights, to mix adapters and to continue token logs."""

from typing import Any

from vllm.distributed.kv_transfer import get_kv_transfer_group
from vllm.utils.torch_utils import set_random_seed
from vllm.v1.worker.gpu_worker import Worker

from baton.engine.kv.connector_config import nixl_and_tiers
from baton.engine.model.loaded_weights import LoadedWeights, naming_weights
from baton.engine.model.mixing import Mixer
from baton.engine.model.v1_runner import V1Requests
from baton.engine.platform import patches
from baton.engine.platform.hooks import hook, hooks_by_call
from baton.v1.types_pb2 import Adapter


class MixingWorker(Worker):
    """Identifies its weights and mixes adapters. A pooling model needs no more than this."""

    @hook
    def load_model(self, *, load_dummy_weights: bool = False) -> None:
        with naming_weights(self.vllm_config, self._models) as self._weights:
            super().load_model(load_dummy_weights=load_dummy_weights)
        if self.lora_config:
            manager = self.model_runner.lora_manager
            self._mixer = Mixer(manager._load_adapter, self.lora_config.max_lora_rank, self.device)
            patches.load_adapters_with(manager, self._mixer.load)

    def prepare_dummy_runs(self) -> None:
        if self.lora_config:
            patches.keep_adapters_in_dummy_runs(self.model_runner)

    def _models(self) -> list[Any]:
        draft = self.get_draft_model() if self.speculative_config else None
        return [self.get_model(), *([] if draft is None else [draft])]

    def loaded_weights(self) -> LoadedWeights:
        return self._weights

    def reseed(self, seed: int) -> None:
        """Every rank samples, so all must get the same seed."""
        set_random_seed(seed)

    def begin_mix(self, adapter: bytes) -> None:
        self._mixer.begin(Adapter.FromString(adapter))

    def mix_outcome(self, engine_id: int) -> tuple[int, str] | None:
        return self._mixer.outcome(engine_id)

    def drop_mix(self, engine_id: int) -> None:
        self._mixer.drop(engine_id)

    def hooks(self) -> dict[str, bool]:
        return hooks_by_call(self)


class ContinuingWorker(MixingWorker):
    _v1_requests: V1Requests | None = None  # on the V1 runner

    @hook
    def init_device(self) -> None:
        super().init_device()
        if not self.use_v2_model_runner:
            self._v1_requests = V1Requests(self.model_runner)
            patches.keep_v1_requests_in(self.model_runner, self._v1_requests)

    @hook
    def execute_model(self, scheduler_output: Any) -> Any:
        if self._v1_requests is not None:
            self._v1_requests.rewind_resumed(scheduler_output.scheduled_cached_reqs)
        elif scheduler_output.kv_connector_metadata is not None:
            # Waits for the stores that still read freed blocks. The V2 runner would first clear or copy over them.
            get_kv_transfer_group().handle_preemptions(scheduler_output.kv_connector_metadata)
        return super().execute_model(scheduler_output)

    @hook
    def sample_tokens(self, grammar_output: Any) -> Any:
        if self._v1_requests is None:
            return super().sample_tokens(grammar_output)
        with self._v1_requests.without_draws_for_partial_prefills():
            return super().sample_tokens(grammar_output)

    def connect_peer(self, endpoint: bytes) -> None:
        _nixl().connect(endpoint)

    def attention_backend(self) -> str:
        return str(_nixl().connector_worker.backend_name)

    def hooks(self) -> dict[str, bool]:
        return hooks_by_call(self, _nixl(), self._v1_requests)


def _nixl() -> Any:
    return nixl_and_tiers(get_kv_transfer_group())[0]
