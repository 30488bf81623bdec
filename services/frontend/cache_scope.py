"""Keeps each caller's cached KV apart from that of all other callers."""

import hashlib

import msgspec
from vllm.v1.engine import EngineCoreRequest


def confine_to_cache(request: EngineCoreRequest, cache: str) -> None:
    """Sets the request's salt. It is part of every block's hash and image's id, so it applies to tiers and fetches too.

    A client's own salt is hashed with the cache's name, so a client cannot choose one that reaches another's cache.
    """
    if cache or request.cache_salt:
        request.cache_salt = hashlib.sha256(msgspec.json.encode([cache, request.cache_salt])).hexdigest()[:32]
