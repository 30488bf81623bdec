import contextlib

import pytest

from harness.programs import fork_server


@pytest.fixture(scope="session", autouse=True)
def one_import_of_vllm(request):
    """Variants and root tests start their programs in other environments, where they could not use it."""
    tests = request.session.items
    is_useful = not all(test.get_closest_marker("variant") or test.get_closest_marker("root") for test in tests)
    with fork_server() if is_useful else contextlib.nullcontext():
        yield
