import json
from typing import Any

import ctranslate2

from genbench.convert import converted
from genbench.engines import Engine


class Adapter(Engine):
    def __init__(self, model: str, threads: int) -> None:
        folder = converted(model, "ctranslate2-int8")
        self.generator = ctranslate2.Generator(str(folder), compute_type="int8", intra_threads=threads)
        self.vocabulary: list[str] = json.loads((folder / "vocabulary.json").read_text())

    def _spelled(self, tokens: list[int]) -> list[str]:
        return [self.vocabulary[token] for token in tokens]

    def generate(self, prompts: list[list[int]], new_tokens: int, **options: Any) -> list[list[int]]:
        results = self.generator.generate_batch(
            [self._spelled(prompt) for prompt in prompts],
            max_length=new_tokens,
            end_token=[],
            include_prompt_in_result=False,  # Otherwise the prompt is decoded one token at a time.
            **options,
        )
        return [result.sequences_ids[0] for result in results]

    def decode(self, prompts: list[list[int]], tokens: list[int], steps: int) -> list[list[int]]:
        return self.generate([[token] for token in tokens], steps, static_prompt=self._spelled(prompts[0]))

    def log_probabilities(self, tokens: list[int]) -> list[float]:
        return self.generator.score_batch([self._spelled(tokens)], max_input_length=0)[0].log_probs
