"""Gets each job's adapter into the engine before the job, since a failure inside a step would kill the engine."""

import copy
import itertools
from collections.abc import Callable
from dataclasses import dataclass

from vllm.lora.utils import get_adapter_absolute_path

from baton.common.errors import one_line
from baton.common.file_digests import unchanged
from baton.common.weights import adapter_files
from baton.engine.core import BatonCore
from baton.v1 import types_pb2 as pb
from baton.v1.engine_pb2 import Lease, Submit
from baton.vllm_forms.params import lora_request

# A larger `--max-cpu-loras` raises this limit. At the limit, a job with a new mix waits until another mix is unused.
_MOST_MIXES = 8


@dataclass(slots=True)
class _Mix:
    adapter: pb.Adapter
    engine_id: int  # a counter, since clients choose mixes and could make two 31-bit hashes collide
    is_built: bool = False


class EngineAdapters:
    def __init__(
        self,
        core: BatonCore,
        start: Callable[[Submit, str], None],
        fail: Callable[[str, pb.FailureCode.ValueType, str], None],
    ) -> None:
        """`start` gets a job with the revision of its adapter's files."""
        self.waiting: dict[str, Submit] = {}  # jobs whose mix is not built yet
        self._core = core
        self._config = core.vllm_config.lora_config
        self._start = start
        self._fail = fail
        self._revisions = core.adapter_revisions
        self._loaded: dict[int, None] = {}  # the least recently used first
        self._unloading: set[int] = set()
        self._mixes: dict[str, _Mix] = {}  # the least recently used first
        self._mix_ids = itertools.count(1)

    def submit(self, submit: Submit) -> None:
        log = submit.job.log
        if not log.HasField("adapter"):
            self._start(submit, "")
        elif log.adapter.parts and self._config:
            self.waiting[submit.job.job_id] = submit
        else:
            self._load_and_start(submit)

    def renew(self, lease: Lease) -> None:
        if submit := self.waiting.get(lease.job_id):
            submit.lease.valid_until = lease.valid_until

    def load(self, adapter: pb.Adapter) -> None:
        if not self._config:
            raise ValueError("this worker was started without --enable-lora")
        if adapter.engine_id in self._loaded:
            del self._loaded[adapter.engine_id]
        elif adapter.parts:
            self._core.add_lora(lora_request(adapter))
        else:
            self._read(adapter)
        self._loaded[adapter.engine_id] = None

    def unload(self, adapter: pb.Adapter) -> None:
        """The adapter is removed once its last request has ended."""
        if self._config:
            self._unloading.add(adapter.engine_id)

    def advance(self) -> None:
        """Call it between steps."""
        for engine_id in self._unloading - self._in_use() if self._unloading else ():
            self._unloading.remove(engine_id)
            self._remove(engine_id)
        if (excess := len(self._loaded) - self._core.max_cpu_loras) > 0:
            in_use = self._in_use()
            for engine_id in [each for each in self._loaded if each not in in_use][:excess]:
                self._remove(engine_id)
        for name, adapter in {
            each.job.log.adapter.engine_name: each.job.log.adapter for each in self.waiting.values()
        }.items():
            if name in self._mixes or self._begin(adapter):
                self._start_when_built(name)

    def _read(self, adapter: pb.Adapter) -> None:
        request = lora_request(adapter)
        request.lora_path = get_adapter_absolute_path(adapter.path)  # once, as the hub's branch may move
        try:
            with unchanged(adapter_files(request.lora_path)) as digest:
                self._core.add_lora(request)
        except Exception:
            self._core.remove_lora(adapter.engine_id)
            raise
        self._revisions.note(adapter, [digest])

    def _begin(self, adapter: pb.Adapter) -> bool:
        if len(self._mixes) >= max(_MOST_MIXES, self._core.max_cpu_loras):
            in_use, wanted = self._in_use(), {each.job.log.adapter.engine_name for each in self.waiting.values()}
            unused = (name for name, mix in self._mixes.items() if mix.engine_id not in in_use and name not in wanted)
            if (oldest := next(unused, None)) is None:
                return False
            self._drop(oldest)
        adapter.engine_id = next(number for number in self._mix_ids if number not in self._loaded)
        self._mixes[adapter.engine_name] = _Mix(copy.copy(adapter), adapter.engine_id)
        self._core.collective_rpc("begin_mix", args=(adapter.SerializeToString(),))
        return True

    def _start_when_built(self, name: str) -> None:
        mix = self._mixes[name] = self._mixes.pop(name)
        code, text = pb.FAILURE_CODE_UNSPECIFIED, ""
        if not mix.is_built:
            outcomes = self._core.collective_rpc("mix_outcome", args=(mix.engine_id,))
            if None in outcomes:
                return
            code, text = max(outcomes)
            mix.is_built = True
            if not code:
                self._revisions.note(mix.adapter, text.split())
        for job_id in [job_id for job_id, each in self.waiting.items() if each.job.log.adapter.engine_name == name]:
            submit = self.waiting.pop(job_id)
            submit.job.log.adapter.engine_id = mix.engine_id
            if code:
                self._fail(job_id, code, f"it cannot mix the adapters: {text}")
            else:
                self._load_and_start(submit)
        if code:
            self._drop(name)

    def _load_and_start(self, submit: Submit) -> None:
        adapter = submit.job.log.adapter
        try:
            self.load(adapter)
        except Exception as error:  # no fault of the client's, and another worker may have the files
            self._fail(submit.job.job_id, pb.FAILURE_CODE_REFUSED, f"it cannot load the adapter: {one_line(error)}")
        else:
            self._start(submit, self._revisions.apply(submit.job.log))

    def _in_use(self) -> set[int]:
        requests = self._core.scheduler.requests.values()
        return {each.lora_request.lora_int_id for each in requests if each.lora_request and not each.is_finished()}

    def _drop(self, name: str) -> None:
        mix = self._mixes.pop(name)
        self._remove(mix.engine_id)
        self._revisions.forget(mix.adapter)
        self._core.collective_rpc("drop_mix", args=(mix.engine_id,))

    def _remove(self, engine_id: int) -> None:
        self._core.remove_lora(engine_id)
        self._loaded.pop(engine_id, None)
