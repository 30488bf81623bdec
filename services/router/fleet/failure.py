"""The table of failures: what happened, whom it counts against, and what is tried next."""

from enum import Enum, auto
from typing import NamedTuple

from baton.v1 import types_pb2 as pb


class Against(Enum):
    NOBODY = auto()
    WORKER = auto()  # the request prefers other workers from now on
    PAIR = auto()  # both ends of the transfer; three in a row set a worker aside from transfers
    REQUESTS = auto()  # each one that was on the engine, as any of them may have killed it


class Next(Enum):
    ERROR = auto()  # the request ends
    ELSEWHERE = auto()  # the log is placed again, and the worker gets no work until its next report
    COMPUTE = auto()  # the log is placed again, and what could not be fetched is computed


class Rule(NamedTuple):
    what: str
    against: Against
    next: Next
    status: int = 503  # of a request that ends with this failure


RULES = {
    pb.FAILURE_CODE_INVALID: Rule("the request is invalid", Against.NOBODY, Next.ERROR, 400),
    pb.FAILURE_CODE_DRAINED: Rule("it is draining", Against.NOBODY, Next.ELSEWHERE),
    pb.FAILURE_CODE_CROWDED: Rule("its cache is nearly full", Against.NOBODY, Next.ELSEWHERE),
    pb.FAILURE_CODE_REFUSED: Rule("it cannot take the job", Against.WORKER, Next.ELSEWHERE),
    pb.FAILURE_CODE_STALLED: Rule("the job made no progress", Against.WORKER, Next.ELSEWHERE),
    pb.FAILURE_CODE_UNSPECIFIED: Rule("it failed in an unknown way", Against.WORKER, Next.ELSEWHERE),
    pb.FAILURE_CODE_BAD_HANDLE: Rule("the handle is void", Against.PAIR, Next.COMPUTE),
    pb.FAILURE_CODE_TRANSFER_FAILED: Rule("the transfer failed or came late", Against.PAIR, Next.COMPUTE),
    pb.FAILURE_CODE_BAD_REPLY: Rule("its reply broke the protocol", Against.PAIR, Next.COMPUTE, 502),
    pb.FAILURE_CODE_ENGINE_CRASHED: Rule("its engine died or hung", Against.REQUESTS, Next.ELSEWHERE),
    # A request can take the whole process with it, as when memory runs out.
    pb.FAILURE_CODE_WORKER_LOST: Rule("its process, or the way to it, is gone", Against.REQUESTS, Next.ELSEWHERE),
}
GONE_BEFORE_THE_JOB = Rule("it was gone before the job reached it", Against.WORKER, Next.ELSEWHERE)

_NAMES = {code: pb.FailureCode.Name(code).removeprefix("FAILURE_CODE_").lower() for code in RULES}
# Why requests move, as the label of a metric.
CAUSES = tuple(_NAMES[code] for code, rule in RULES.items() if code and rule.next is not Next.ERROR)


class WorkerFailure(Exception):
    def __init__(self, worker: str, code: pb.FailureCode.ValueType, message: str, *, had_job: bool = True) -> None:
        super().__init__(f"worker {worker}: {message}")
        self.worker = worker
        self.code = code if code in RULES else pb.FAILURE_CODE_UNSPECIFIED  # a newer worker may know more codes
        self.cause = _NAMES[self.code]
        rule = RULES[self.code]
        self.rule = GONE_BEFORE_THE_JOB if rule.against is Against.REQUESTS and not had_job else rule
