import os
import signal
import tempfile

import pytest

# Whatever a test starts keeps its files out of the user's home, and shares only the libraries' caches.
_HOME = tempfile.TemporaryDirectory(prefix="baton-tests-")
_CACHE = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
_DOWNLOADS = {"HF_HOME": "huggingface", "UV_CACHE_DIR": "uv"}
# Without these, `baton up` would name its own data folder, and so could not use the tests' fork server.
_COMPILED = {"VLLM_CACHE_ROOT": "vllm", "TORCHINDUCTOR_CACHE_DIR": "torchinductor", "TRITON_HOME": "triton"}
for _variable, _folder in (_DOWNLOADS | _COMPILED).items():
    os.environ.setdefault(_variable, f"{_CACHE}/{_folder}")
os.environ |= {"XDG_STATE_HOME": f"{_HOME.name}/state", "XDG_CACHE_HOME": f"{_HOME.name}/cache"}
os.environ.pop("BATON_DATA_DIR", None)
# A shell's background jobs ignore Ctrl-C, and the programs that tests interrupt would inherit that.
signal.signal(signal.SIGINT, signal.default_int_handler)

pytest.register_assert_rewrite("harness", "tests.support", "tests.deploy")

import harness.programs  # noqa: E402, F401  It notes the environment before anything imports vLLM.
from baton.cli.download import fetch_model  # noqa: E402
from baton.common.processes import long_lived_imports  # noqa: E402
from baton.common.settings import DEFAULT_MODEL  # noqa: E402


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    with long_lived_imports():
        return (yield)


@pytest.fixture(scope="session", autouse=True)
def downloaded_model():
    """Once, for every program that the tests start."""
    fetch_model(DEFAULT_MODEL, None)
