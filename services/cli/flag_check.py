"""`python -m baton.cli.flag_check engines|router`: checks services' flags as far as it can without weights.

It reads the arguments and variables of a router and of some workers, and its last line names the first mistake.
"""

import contextlib
import os
import sys
from collections.abc import Iterator, Sequence
from typing import TypeVar

import msgspec

from baton.cli.flags import read_settings
from baton.cli.main import parse
from baton.cli.router import load_api, set_api_environment
from baton.common.errors import StartError, one_line
from baton.common.nodes import NodeLayout
from baton.common.ranks import local_ranks
from baton.common.settings import RouterSettings, ServiceSettings, WorkerSettings
from baton.common.tls import Certificates
from baton.frontend.interface import WorkerFlags
from baton.router.front.http.auth import Keys
from baton.router.front.tls import FrontTls
from baton.state.store import Store
from baton.worker.engine_process import engine_environment

S = TypeVar("S", bound=ServiceSettings)
Command = tuple[list[str], dict[str, str]]


def check(part: str, router: Command, workers: Sequence[Command]) -> None:
    with _as_service(RouterSettings, router) as settings:
        _check_files(settings)
    with _as_service(WorkerSettings, workers[0]) as worker:
        environment = engine_environment(worker, worker.host)
    if part == "router":
        set_api_environment(settings)
    else:
        os.environ.update({name: value for name, value in environment.items() if name not in workers[0][1]})
    from baton.vllm_forms.arguments import parse_vllm_arguments

    # All of these first, since the rest fetches each model's config and tokenizer.
    for command in (router, *workers):
        with _as_service(WorkerSettings if command in workers else RouterSettings, command) as each:
            parse_vllm_arguments(each)
    if part == "router":
        _load_apis(router, workers)
    else:
        _configure_engines(workers)


def _check_files(settings: RouterSettings) -> None:
    Store(settings.redis, settings.cluster)
    Keys(settings)
    if settings.ssl_certfile:
        FrontTls(settings)
    Certificates.of_cluster(settings.cluster_tls)


def _load_apis(router: Command, workers: Sequence[Command]) -> None:
    with _as_service(RouterSettings, router) as settings:
        load_api(settings, settings.model, None)
    for command in workers:
        with _as_service(WorkerSettings, command) as worker:
            if (worker.model, worker.rollout) != (settings.model, settings.rollout):
                load_api(settings, worker.model, WorkerFlags(worker.vllm_args))


def _configure_engines(workers: Sequence[Command]) -> None:
    from baton.engine.config import engine_config

    for command in workers:
        with _as_service(WorkerSettings, command) as worker:
            is_group = NodeLayout.of(worker.vllm_args).workers > 1
            engine_config(local_ranks("generation", worker, worker.host, ())[0] if is_group else worker)


@contextlib.contextmanager
def _as_service(kind: type[S], command: Command) -> Iterator[S]:
    """Sets the service's variables and yields its settings. Its GPUs are left out, as a process cannot change them."""
    arguments, variables = command
    before = dict(os.environ)
    os.environ.update({name: value for name, value in variables.items() if name != "CUDA_VISIBLE_DEVICES"})
    try:
        yield read_settings(kind, parse(arguments))
    except Exception as error:
        raise StartError(f"{variables['BATON_ID']}: {one_line(error)}") from None
    finally:
        os.environ.clear()
        os.environ.update(before)


if __name__ == "__main__":
    first, *others = msgspec.json.decode(sys.stdin.buffer.read(), type=list[Command])
    try:
        check(sys.argv[1], first, others)
    except StartError as mistake:
        print(f"\n{mistake}", file=sys.stderr, flush=True)
        os._exit(1)
    os._exit(0)  # vLLM's threads would keep the process
