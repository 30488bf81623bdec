"""vLLM's own flags, parsed by vLLM's own parser."""

import argparse
from typing import NoReturn

from vllm import __version__ as vllm_version
from vllm.config import ModelConfig
from vllm.entrypoints.launchers.cli_args import make_arg_parser, validate_parsed_serve_args
from vllm.utils.argparse_utils import FlexibleArgumentParser

from baton.common.environment import flag_name, flags_from_environment
from baton.common.errors import StartError
from baton.common.settings import ServiceSettings
from baton.common.token_log import PROTOCOL_VERSION
from baton.v1.types_pb2 import Fingerprint

# Baton sets these itself, or does their job another way.
_UNSUPPORTED = (
    "kv_transfer_config",
    "kv_events_config",
    "kv_offloading_size",
    "scheduler_cls",
    "worker_cls",
    "data_parallel_size",
    "enable_prompt_embeds",
    "enable_mm_embeds",
    "enable_sleep_mode",
    "watermark_config",
    # Their reply fields would stay empty.
    "enable_return_routed_experts",
    "return_sampling_mask",
    "per_request_spec_decode_metrics",
)


class _Parser(FlexibleArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise StartError(message)


def flag_list() -> str:
    """The text of `cli/vllm_flags.txt`."""
    actions = make_arg_parser(_Parser())._option_string_actions
    return "".join(f"{flag}{' switch' * (action.nargs == 0)}\n" for flag, action in sorted(actions.items()))


def parse_vllm_arguments(settings: ServiceSettings) -> argparse.Namespace:
    parser = make_arg_parser(_Parser(allow_abbrev=False))
    # A flag of Baton's is not vLLM's, even where the two share a name.
    own = {flag_name(name) for name in (*vars(settings), "api_key", "grpc_port", "config")}
    inherited = flags_from_environment(parser, skip=own)
    arguments: argparse.Namespace = parser.parse_args([*inherited, "--model", settings.model, *settings.vllm_args])
    for name in _UNSUPPORTED:
        if getattr(arguments, name) != parser.get_default(name):
            raise StartError(f"Baton does not take {flag_name(name)}")
    if arguments.model_tag:
        raise StartError(f"{arguments.model_tag!r} belongs to no flag; a model goes first, or after --model")
    validate_parsed_serve_args(arguments)
    # Any worker may get any request, so an image has to travel whole each time.
    arguments.mm_processor_cache_gb = 0
    return arguments


def model_fingerprint(model: ModelConfig) -> Fingerprint:
    return Fingerprint(
        protocol_version=PROTOCOL_VERSION,
        engine_version=vllm_version.partition("+")[0],
        model=model.model,
        max_model_len=model.max_model_len,
    )
