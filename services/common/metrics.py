"""What the services' Prometheus series share."""

import functools
import logging
from collections.abc import Callable
from typing import ParamSpec

logger = logging.getLogger(__name__)
P = ParamSpec("P")

KV_SOURCES = ("local", "pulled", "restored", "computed")
SECONDS_BUCKETS = (0.005, 0.01, 0.025, 0.05, 0.075, 0.1, 0.15, 0.25, 0.5, 0.75, 1, 2.5, 5, 10, 20, 40, 80)


def never_fails(observe: Callable[P, None]) -> Callable[P, None]:
    """For code that only tells of a request, and so must not be able to end it."""

    @functools.wraps(observe)
    def guarded(*args: P.args, **kwargs: P.kwargs) -> None:
        try:
            observe(*args, **kwargs)
        except Exception:
            logger.exception("Could not record a metric or a span; the request goes on")

    return guarded
