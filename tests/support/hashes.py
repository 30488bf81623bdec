"""Block hashes, as a router computes them."""

from tests.support.stack import api_layer


def block_hashes(tokens: list[int], block_size: int) -> list[int]:
    client = api_layer()._client
    from vllm import SamplingParams
    from vllm.inputs import tokens_input

    return client.prepare(tokens_input(tokens), SamplingParams(), "id", {}).block_hashes(block_size)
