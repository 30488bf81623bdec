"""What the sweep may tune in a peer."""

import msgspec

DEFAULT_MAX_SEQUENCES = 128


class Settings(msgspec.Struct, frozen=True, omit_defaults=True, forbid_unknown_fields=True):
    """None leaves the peer's own default."""

    # --max-num-batched-tokens: bounds one step, and so the gap that a prefill causes.
    batch: int | None = None
    # --long-prefill-token-threshold: bounds one prompt's share of a step, so that a short prompt can pass a long one.
    threshold: int | None = None
    # --long-prefill-token-threshold-adaptive: raises the threshold to an equal share of the step.
    adaptive: bool = False
    # vllm-router's --policy.
    policy: str | None = None
    # Runs the model in the scheduler's process, which otherwise polls a worker process on the same cores.
    in_process: bool = False

    def __str__(self) -> str:
        return ",".join(f"{name}={value}" for name, value in msgspec.to_builtins(self).items()) or "defaults"

    def scheduler_flags(self) -> list[str]:
        flags = []
        if self.batch is not None:
            # vLLM refuses more sequences than tokens in a step.
            sequences = min(self.batch, DEFAULT_MAX_SEQUENCES)
            flags += [f"--max-num-batched-tokens={self.batch}", f"--max-num-seqs={sequences}"]
        if self.threshold is not None:
            flags.append(f"--long-prefill-token-threshold={self.threshold}")
        if self.adaptive:
            flags.append("--long-prefill-token-threshold-adaptive")
        return flags


def parse_settings(text: str) -> Settings:
    """The inverse of `str`: reads `batch=96,threshold=48` or `defaults`."""
    pairs = [] if text == "defaults" else [pair.partition("=") for pair in text.split(",")]
    return msgspec.convert({name: value for name, _, value in pairs}, Settings, strict=False)
