"""vLLM's own flags, parsed by vLLM's own parser."""

import argparse
import copy
import functools
from collections.abc import Iterable, Sequence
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
from baton.vllm_forms.flag_support import IMAGES_TRAVEL, OWN_SETTINGS, REFUSED, REFUSED_IF_GIVEN
from baton.vllm_forms.patching import override


class _Parser(FlexibleArgumentParser):
    @override(FlexibleArgumentParser)
    def error(self, message: str) -> NoReturn:
        raise StartError(message)


def flag_list() -> str:
    """The text of `cli/vllm_flags.txt`."""
    actions = _parser()._option_string_actions
    return "".join(f"{flag}{' switch' * (action.nargs == 0)}\n" for flag, action in sorted(actions.items()))


def given_flags(settings: ServiceSettings) -> list[str]:
    """Returns vLLM's flags: first those from environment variables, then those from the command line."""
    # A flag of Baton's is not vLLM's, even where the two share a name.
    own = {flag_name(name) for name in OWN_SETTINGS}
    return [*flags_from_environment(_parser(), skip=own), *settings.vllm_args]


def shared_flags(settings: ServiceSettings) -> list[str]:
    """What a worker tells routers of its flags."""
    private = argparse.ArgumentParser(add_help=False, allow_abbrev=False)
    private.add_argument("--hf-token", "--hf_token", nargs="?")
    private.add_argument("--master-addr", "--master_addr")  # a router would take each new one for new flags
    private.add_argument("--data-parallel-start-rank", "--data_parallel_start_rank")
    return private.parse_known_args(given_flags(settings))[1]


def is_given(flags: Sequence[str], flag: str) -> bool:
    return any(each.partition("=")[0].replace("_", "-") == flag for each in flags)


def parse_vllm_arguments(settings: ServiceSettings, flags: Sequence[str] | None = None) -> argparse.Namespace:
    """`flags` stand in for those of this process."""
    parser, flags = _parser(), given_flags(settings) if flags is None else flags
    arguments: argparse.Namespace = parser.parse_args(["--model", settings.model, *flags])
    arguments = copy.deepcopy(arguments)  # its defaults are the parser's own objects
    for name in changed(arguments, REFUSED):
        raise StartError(f"Baton does not take {flag_name(name)}: {REFUSED[name]}")
    for flag in (flag for flag in REFUSED_IF_GIVEN if is_given(flags, flag)):
        raise StartError(f"Baton does not take {flag}: {REFUSED_IF_GIVEN[flag]}")
    if is_given(flags, "--mm-processor-cache-gb") and arguments.mm_processor_cache_gb:
        raise StartError(f"Baton takes --mm-processor-cache-gb only as 0: {IMAGES_TRAVEL}")
    if arguments.model_tag:
        raise StartError(f"{arguments.model_tag!r} belongs to no flag; a model goes first, or after --model")
    validate_parsed_serve_args(arguments)
    arguments.mm_processor_cache_gb = 0
    if not is_given(flags, "--scheduling-policy"):
        arguments.scheduling_policy = "priority"
    arguments.enable_prompt_tokens_details |= not is_given(flags, "--no-enable-prompt-tokens-details")
    return arguments


def changed(arguments: argparse.Namespace, names: Iterable[str]) -> list[str]:
    return [name for name in names if getattr(arguments, name, None) != getattr(_defaults(), name, None)]


@functools.cache
def _parser() -> argparse.ArgumentParser:
    parser: argparse.ArgumentParser = make_arg_parser(_Parser(allow_abbrev=False))
    return parser


@functools.cache
def _defaults() -> argparse.Namespace:
    return _parser().parse_args([])


def model_fingerprint(model: ModelConfig) -> Fingerprint:
    return Fingerprint(
        protocol_version=PROTOCOL_VERSION,
        engine_version=vllm_version.partition("+")[0],
        model=model.model,
        max_model_len=model.max_model_len,
    )
