"""What `main.py` calls for a pooling model."""

from collections.abc import Sequence

from baton.common.engine_channel import Channel
from baton.common.settings import WorkerSettings
from baton.engine.core import BatonCore
from baton.engine.loop import EngineLoop


class PoolingLoop(EngineLoop):
    def __init__(self, core: BatonCore, flags: Sequence[str], channel: Channel) -> None:
        super().__init__(core, WorkerSettings(), channel, flags)
