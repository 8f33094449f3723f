from genbench.engines import Engine
from mtnlg_serve import LLM


class Adapter(Engine):
    def __init__(self, model: str, threads: int, dtype: str | None, quantize: str | None, kernels: str | None) -> None:
        self.llm = LLM(
            model,
            tp=1,
            dtype=dtype,
            quantize=quantize,
            threads=threads,
            kernels=kernels,
            prefix_cache=False,
            speculate=False,
        )

    def generate(self, prompts: list[list[int]], new_tokens: int) -> list[list[int]]:
        replies = self.llm.generate(prompts, max_tokens=new_tokens, temperature=0, ignore_eos=True)
        return [list(reply.token_ids) for reply in replies]

    def log_probabilities(self, tokens: list[int]) -> list[float]:
        return self.llm.generate([tokens], max_tokens=0, prompt_logprobs=True)[0].prompt_logprobs[1:]

    def close(self) -> None:
        self.llm.close()
