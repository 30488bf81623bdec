import pytest

pytest.register_assert_rewrite("harness", "tests.support", "tests.deploy")

import harness.programs  # noqa: E402, F401  It notes the environment before anything imports vLLM.
