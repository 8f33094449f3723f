from contextlib import ExitStack
from functools import cached_property, partial
from typing import Any

from genbench.engines import Engine
from mtnlg_serve import LLM


def _greedy(llm: LLM, prompts: list[list[int]], new_tokens: int) -> list[list[int]]:
    replies = llm.generate(prompts, max_tokens=new_tokens, temperature=0, ignore_eos=True)
    return [list(reply.token_ids) for reply in replies]


class Adapter(Engine):
    def __init__(self, model: str, **options: Any) -> None:
        self._load, self._open = partial(LLM, model, speculate=False, **options), ExitStack()
        self.llm = self._open.enter_context(self._load(prefix_cache=False))

    @cached_property
    def _caching(self) -> LLM:
        return self._open.enter_context(self._load(prefix_cache=True))

    def generate(self, prompts: list[list[int]], new_tokens: int) -> list[list[int]]:
        return _greedy(self.llm, prompts, new_tokens)

    def decode(self, prompts: list[list[int]], tokens: list[int], steps: int) -> list[list[int]]:
        return _greedy(self._caching, [[*prompt, token] for prompt, token in zip(prompts, tokens, strict=True)], steps)

    def log_probabilities(self, tokens: list[int]) -> list[float]:
        return self.llm.generate([tokens], max_tokens=0, prompt_logprobs=True)[0].prompt_logprobs[1:]

    def close(self) -> None:
        self._open.close()
