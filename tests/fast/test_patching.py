"""A patch or an override of something that vLLM has changed stops the start, and says what has changed."""

import pytest

from baton.common.errors import StartError
from baton.vllm_forms.patching import override, patch, patched
from tests.support.stack import api_layer


class Sampler:
    def cut(self, logits, top_k):
        return logits[:top_k]

    def sample(self, rows):
        return [self.cut(row, 1) for row in rows]

    def reset(self):
        pass


def test_a_patch_takes_effect_and_a_temporary_one_is_undone_after_an_error():
    sampler = Sampler()
    patch(sampler, "cut", lambda logits, top_k: logits[-top_k:], used_by=Sampler.sample)
    assert sampler.sample([[1, 2]]) == [[2]]
    with pytest.raises(IndexError), patched(sampler, "cut", lambda logits, *_: logits[5], used_by=Sampler.sample):
        sampler.sample([[1, 2]])
    assert sampler.sample([[1, 2]]) == [[2]]


@pytest.mark.parametrize(
    ("name", "replacement", "used_by", "message"),
    [
        ("trim", lambda logits, top_k: logits, Sampler.sample, r"has no Sampler\.trim"),
        ("cut", lambda logits: logits, Sampler.sample, r"the parameters \(logits, top_k\), not \(logits\)"),
        ("cut", lambda top_k, *rest: rest, Sampler.sample, r"the parameters \(logits, top_k\), not \(top_k\)"),
        ("cut", lambda logits, top_k: logits, Sampler.reset, r"does not use cut in Sampler\.reset"),
    ],
)
def test_a_patch_of_a_changed_target_is_refused_and_changes_nothing(name, replacement, used_by, message):
    sampler = Sampler()
    with pytest.raises(StartError, match=message):
        patch(sampler, name, replacement, used_by=used_by)
    assert vars(sampler) == {}


def test_an_override_needs_a_method_with_the_same_parameters():
    def reset(self): ...

    def cut(self, logits): ...

    def trim(self): ...

    assert override(Sampler)(reset) is reset
    with pytest.raises(StartError, match=r"gives Sampler\.cut the parameters"):
        override(Sampler)(cut)
    with pytest.raises(StartError, match=r"has no Sampler\.trim"):
        override(Sampler)(trim)


def test_a_threads_copy_of_the_tokenizer_gives_the_same_tokens_and_has_its_own_truncation():
    model = api_layer().model_names[0]
    from vllm.tokenizers import cached_get_tokenizer, hf

    original = cached_get_tokenizer(model)
    twin, text = hf.copy.deepcopy(original), "Ünïcödé, <|im_end|> and 漢字."
    assert twin.encode(text) == original.encode(text)
    assert len(twin.encode(text, truncation=True, max_length=2)) == 2
    assert original._tokenizer.truncation is None
    assert twin.get_vocab() is original.get_vocab()
