"""The int8 KV cache, as a setting."""

import pytest

from mtnlg.errors import MtnlgError
from mtnlg_serve import LLM
from mtnlg_serve.backends.cpu import library

PROMPT = list(range(1, 50))


@pytest.mark.skipif(not library.choose_variant(None), reason="the CPU kernels were not built")
def test_replies_are_near_transformers_and_the_same_warm_and_in_a_batch(llama):
    options = {"seed": 1, "max_tokens": 8, "logprobs": True, "ignore_eos": True}
    with LLM(llama.folder, backend="cpu", cache_dtype="int8", threads=1) as llm:
        (alone,) = llm.generate(PROMPT, **options)
        assert llm.generate([PROMPT[:20], PROMPT], **options)[1] == alone
    expected = llama.scores(PROMPT + alone.token_ids)[-8:]
    assert pytest.approx(expected, abs=1e-4) != alone.logprobs == pytest.approx(expected, abs=0.1)


def test_another_back_end_refuses_it(llama):
    with pytest.raises(MtnlgError, match="does not take --cache-dtype"):
        LLM(llama.folder, backend="torch", cache_dtype="int8")
