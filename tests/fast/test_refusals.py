"""Set-ups that are known to go wrong end the start, by name."""

from unittest.mock import PropertyMock, patch

import pytest
from vllm.config import ModelConfig, VllmConfig

from baton.common.errors import StartError
from baton.engine.refusals import refuse_what_is_wrong
from tests.support.step_bench import config_for


@pytest.mark.parametrize(
    ("owner", "name", "value", "cause"),
    [
        (VllmConfig, "num_prefill_lookahead_tokens", 2, "multi-module MTP"),
        (ModelConfig, "is_encoder_decoder", True, "encoder-decoder"),
        (ModelConfig, "is_diffusion", True, "diffusion"),
    ],
)
def test_a_kind_of_model(owner, name, value, cause):
    config = config_for()
    with patch.object(owner, name, PropertyMock(return_value=value)), pytest.raises(StartError, match=cause):
        refuse_what_is_wrong(config, has_tiers=False)


def test_watermarking():
    with pytest.raises(StartError, match="does not take --watermark-config"):
        config_for('--watermark-config={"key": 1}')
