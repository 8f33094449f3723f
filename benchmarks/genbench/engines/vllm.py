from vllm import LLM, SamplingParams

from genbench.engines import Engine
from genbench.paths import model_context, model_folder
from genbench.workloads import LONG_WORKLOADS


class Adapter(Engine):
    interruptible = False

    def __init__(self, model: str, threads: int) -> None:
        self.llm = LLM(
            str(model_folder(model)),
            dtype="bfloat16",
            enable_prefix_caching=False,
            gpu_memory_utilization=0.3,  # The other engines stay loaded.
            max_model_len=min(model_context(model), LONG_WORKLOADS["passage"].context),
        )

    def _run(self, prompts: list[list[int]], **options: object) -> list:
        sampling = SamplingParams(temperature=0, ignore_eos=True, detokenize=False, **options)
        return self.llm.generate([{"prompt_token_ids": prompt} for prompt in prompts], sampling, use_tqdm=False)

    def generate(self, prompts: list[list[int]], new_tokens: int) -> list[list[int]]:
        return [list(reply.outputs[0].token_ids) for reply in self._run(prompts, max_tokens=new_tokens)]

    def log_probabilities(self, tokens: list[int]) -> list[float]:
        positions = self._run([tokens], max_tokens=1, prompt_logprobs=0)[0].prompt_logprobs
        return [position[token].logprob for position, token in zip(positions[1:], tokens[1:], strict=True)]
