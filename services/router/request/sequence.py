"""One prompt's token log, as the router keeps it from the first attempt to the last."""

import secrets
import time
from collections.abc import Callable

from baton.frontend.interface import Decoded, Prompt
from baton.router.pool.reservation import Reservation
from baton.router.request.choice_times import ChoiceTimes
from baton.router.request.recorder import Recorder
from baton.scheduling.views import Demand, WorkerView
from baton.v1 import types_pb2 as pb


class Sequence:
    def __init__(
        self, prompt: Prompt, position: int, recorder: Recorder, deliver: Callable[[pb.Output, Decoded | None], None]
    ) -> None:
        self.position = position
        self.recorder = recorder
        self._deliver = deliver
        self.block_hashes = prompt.block_hashes
        self.prompt_tokens = len(prompt.log.prompt_token_ids)
        self.output_tokens = self.new_tokens = 0  # `new_tokens` leaves out those from before a resume
        self.was_placed = False
        self._prefiller = ""
        self._decoder = prompt.decoder
        self._log = prompt.log
        self._log.request_id = f"{recorder.record.id}.{position}"
        self._log.traceparent = recorder.span.traceparent
        self._open: dict[int, list[int]] = {choice.index: [] for choice in prompt.log.choices}
        self._was_prefilled = False
        self._times = ChoiceTimes(recorder.series, recorder.arrived, prompt.log, is_timed=not recorder.is_flex)

    @property
    def is_finished(self) -> bool:
        return not self._open

    @property
    def open_choices(self) -> list[int]:
        return list(self._open)

    @property
    def priority(self) -> int:
        return self._log.priority

    def demand(self, *, may_transfer: bool, may_fetch: bool, leaves: WorkerView | None) -> Demand:
        log, earlier = self._log, len(next(iter(self._open.values()), ()))
        choices = len(self._open) or 1  # it may end while it waits to move
        return Demand(
            self.prompt_tokens,
            log.max_tokens,
            choices,
            earlier,
            may_transfer,
            may_fetch,
            leaves,
            own_first_token_target=None if self.output_tokens else self.recorder.own_targets.first_token,
            waited_seconds=self._waited_seconds(),
            is_flex=self.recorder.is_flex,
        )

    def note_placement(self, reservation: Reservation) -> None:
        self.was_placed = True
        self._prefiller = reservation.prefiller.id
        self.recorder.note_placement(reservation)

    def job(self, group: list[int], load: pb.Load | None = None) -> pb.Job:
        """The log of the group's open choices as it stands now, under a job id that no other attempt has."""
        job = pb.Job(job_id=secrets.token_hex(8), router_id=self.recorder.record.router, load=load, log=self._log)
        job.caller, job.is_flex = self.recorder.record.caller, self.recorder.is_flex
        job.first_token_target_seconds = self.recorder.fixed_first_token_target or 0.0
        job.waited_seconds = self._waited_seconds()
        job.own_first_token_seconds, job.own_pace_seconds = (each or 0.0 for each in self.recorder.own_targets)
        del job.log.choices[:]
        for index in filter(self._open.__contains__, group):
            job.log.choices.add(index=index, output_token_ids=self._open[index])
        return job

    def accept(self, output: pb.Output, tokens: list[int]) -> bool:
        """Adds a worker's output to the log and passes it on. Returns whether its choice has ended."""
        if output.HasField("usage"):
            self.recorder.count_usage(output.usage, again=self._was_prefilled)
            if not self._was_prefilled:
                self.recorder.note_prefiller(self._prefiller)
        if not self._was_prefilled:
            self.recorder.tally.count_prompt(self.prompt_tokens, output.usage.cached_tokens)
        self.recorder.count_output(output, len(tokens))
        self.new_tokens += len(tokens)
        if not (log := self._open[output.choice]):
            self._times.note_first(output)
        decoded, ended = self.append(output, tokens)
        self.recorder.tally.output_tokens += len(tokens)  # without those that came after a stop string
        if ended:
            self._times.note_last(output, len(log), is_last_choice=self.is_finished)
        self._deliver(output, decoded)
        return ended

    def append(self, output: pb.Output, tokens: list[int]) -> tuple[Decoded | None, bool]:
        """Adds an output to the log without counting it in the metrics. A resume replays stored outputs with this."""
        self._was_prefilled = True
        self.output_tokens += len(tokens)
        self._open[output.choice] += tokens
        decoded, stopped = self._decoder.decode(output, tokens)
        self.recorder.record.output_tokens += len(tokens)
        ended = stopped or bool(output.finish_reason)
        if ended:
            del self._open[output.choice]
        return decoded, ended

    def _waited_seconds(self) -> float:
        """Returns the wait for the first token so far. It is 0 for a stream that has begun and is computed again."""
        return 0.0 if self.output_tokens else time.monotonic() - self.recorder.arrived
