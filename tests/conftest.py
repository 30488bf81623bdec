import pytest

pytest.register_assert_rewrite("tests.support", "tests.deploy")

import tests.support.programs  # noqa: E402, F401  It notes the environment before anything imports vLLM.
