"""Keeps what workers cache for one caller from all others."""

import hashlib

import msgspec
from vllm.v1.engine import EngineCoreRequest


def confine_to_cache(request: EngineCoreRequest, cache: str) -> None:
    """The salt enters every block's hash and image's id, so it holds in tiers, fetches and the router's index too.

    A client's own salt is hashed with the cache's name, so no choice of it leads to another's cache.
    """
    if cache or request.cache_salt:
        request.cache_salt = hashlib.sha256(msgspec.json.encode([cache, request.cache_salt])).hexdigest()[:32]
