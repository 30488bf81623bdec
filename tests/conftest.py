import pytest

pytest.register_assert_rewrite("harness", "tests.support", "tests.deploy")

import harness.programs  # noqa: E402, F401  It notes the environment before anything imports vLLM.
from baton.cli.download import fetch_model  # noqa: E402
from baton.common.settings import DEFAULT_MODEL  # noqa: E402


@pytest.fixture(scope="session", autouse=True)
def downloaded_model():
    """Once, for every program that the tests start."""
    fetch_model(DEFAULT_MODEL, None)
