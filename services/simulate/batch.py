"""The streams that a worker decodes."""

import bisect
import heapq
import itertools

from baton.simulate.request import Job


class Batch:
    """Advances by any number of steps at a cost that does not depend on the number of streams."""

    def __init__(self) -> None:
        self.streams = 0
        self.context_tokens = 0
        self._step = 0
        self._order = itertools.count()
        self._endings: list[tuple[int, int, int, Job]] = []  # heap of (last step, order, first step, job)
        # (step, its gap), gaps falling: the first entry after a step holds the longest gap since then.
        self._peaks: list[tuple[int, float]] = []

    def add(self, job: Job) -> None:
        """The job has its first token. Its first gap began before it joined, so the caller records that one."""
        request = job.request
        self.streams += request.choices
        self.context_tokens += request.choices * (request.prompt_tokens + 1)
        heapq.heappush(self._endings, (self._step + request.output_tokens - 1, next(self._order), self._step + 1, job))

    def lead(self, pace: float, now: float) -> float:
        """The least by which a stream is ahead of that pace."""
        dues = ((job.first_token_at or now) + (self._step + 1 - first) * pace for _, _, first, job in self._endings)
        return min(dues, default=now) - now

    def output_tokens(self, job: Job) -> int | None:
        """How many tokens the job has, or None if it is not in the batch."""
        return next((self._step - first + 2 for _, _, first, each in self._endings if each is job), None)

    def steps_until_one_ends(self) -> int:
        return self._endings[0][0] - self._step

    def advance(self, steps: int, gap: float) -> list[Job]:
        """Gives each stream `steps` tokens, `gap` seconds apart. Returns the jobs that ended."""
        self._step += steps
        self.context_tokens += steps * self.streams
        while self._peaks and self._peaks[-1][1] <= gap:
            self._peaks.pop()
        self._peaks.append((self._step, gap))
        ended = []
        while self._endings and self._endings[0][0] <= self._step:
            _, _, first_step, job = heapq.heappop(self._endings)
            if first_step < self._step:
                _, longest = self._peaks[bisect.bisect_left(self._peaks, (first_step + 1,))]
                job.longest_gap = max(job.longest_gap, longest)
            request = job.request
            self.streams -= request.choices
            self.context_tokens -= request.choices * (request.prompt_tokens + request.output_tokens)
            ended.append(job)
        return ended
