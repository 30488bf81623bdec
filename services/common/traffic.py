"""What `baton up` tells its routers about the versions of its models, in their `--traffic-file`."""

import msgspec


class Traffic(msgspec.Struct):
    # For each lineage that is being updated: the share of new requests for each rollout. A rollout that is not named
    # gets none, and requests wait while all the shares are 0.
    shares: dict[str, dict[str, float]] = {}
    removed: list[str] = []  # the lineages that have been scaled to no workers
