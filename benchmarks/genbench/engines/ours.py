from typing import Any

from genbench.engines import Engine
from mtnlg_serve import LLM


class Adapter(Engine):
    def __init__(self, model: str, **options: Any) -> None:
        self.llm = LLM(model, prefix_cache=False, speculate=False, **options)

    def generate(self, prompts: list[list[int]], new_tokens: int) -> list[list[int]]:
        replies = self.llm.generate(prompts, max_tokens=new_tokens, temperature=0, ignore_eos=True)
        return [list(reply.token_ids) for reply in replies]

    def log_probabilities(self, tokens: list[int]) -> list[float]:
        return self.llm.generate([tokens], max_tokens=0, prompt_logprobs=True)[0].prompt_logprobs[1:]

    def close(self) -> None:
        self.llm.close()
