import os
import tempfile

import pytest

# Whatever a test starts keeps its state out of the user's own.
_STATE = tempfile.TemporaryDirectory(prefix="baton-tests-")
os.environ["XDG_STATE_HOME"] = _STATE.name
os.environ.pop("BATON_DATA_DIR", None)

pytest.register_assert_rewrite("harness", "tests.support", "tests.deploy")

import harness.programs  # noqa: E402, F401  It notes the environment before anything imports vLLM.
from baton.cli.download import fetch_model  # noqa: E402
from baton.common.settings import DEFAULT_MODEL  # noqa: E402


@pytest.fixture(scope="session", autouse=True)
def downloaded_model():
    """Once, for every program that the tests start."""
    fetch_model(DEFAULT_MODEL, None)
