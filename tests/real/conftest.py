import contextlib

import pytest

from harness.programs import fork_server
from tests.support.gpu_environments import AS_ON_GPUS, ON_V2


@pytest.fixture(scope="session", autouse=True)
def one_import_of_vllm(request):
    """Root tests start their programs in pods, which could not use it."""
    is_useful = not all(test.get_closest_marker("root") for test in request.session.items)
    with fork_server() if is_useful else contextlib.nullcontext():
        yield


@pytest.fixture(scope="session")
def one_import_for_each_gpu_environment():
    with fork_server(AS_ON_GPUS), fork_server(ON_V2):
        yield
