from functools import cached_property
from typing import Any

import numpy as np
import openvino
import openvino_genai as genai

from genbench.convert import converted
from genbench.engines import Engine

# Of 32 tokens: room for a whole workload, so that nothing is preempted or reallocated.
KV_BLOCKS, DEEP_KV_BLOCKS = 160, 320


def _tensor(tokens: list[int]) -> openvino.Tensor:
    return openvino.Tensor(np.array([tokens], dtype=np.int64))


def _greedy(pipeline: genai.ContinuousBatchingPipeline, prompts: list[list[int]], new_tokens: int) -> list[list[int]]:
    config = genai.GenerationConfig(max_new_tokens=new_tokens, ignore_eos=True)
    results = pipeline.generate([_tensor(prompt) for prompt in prompts], [config] * len(prompts))
    return [result.m_generation_ids[0] for result in results]


class Adapter(Engine):
    def __init__(
        self, model: str, threads: int, weights: str, properties: dict[str, Any], step_tokens: int = 512
    ) -> None:
        """OpenVINO's own default for `step_tokens` would cut the prefill workload in two."""
        self._folder, self._step_tokens = converted(model, f"openvino-{weights}"), step_tokens
        # A mapped file may be paged out while the others run.
        self._properties = {"INFERENCE_NUM_THREADS": threads, "ENABLE_MMAP": False, **properties}
        self.pipeline = self._pipeline(KV_BLOCKS, prefix_cache=False)

    def _pipeline(self, kv_blocks: int, prefix_cache: bool) -> genai.ContinuousBatchingPipeline:
        scheduler = genai.SchedulerConfig()
        scheduler.num_kv_blocks, scheduler.enable_prefix_caching = kv_blocks, prefix_cache
        scheduler.max_num_batched_tokens = self._step_tokens
        return genai.ContinuousBatchingPipeline(self._folder, scheduler, "CPU", self._properties)

    @cached_property
    def _caching(self) -> genai.ContinuousBatchingPipeline:
        return self._pipeline(DEEP_KV_BLOCKS, prefix_cache=True)

    def generate(self, prompts: list[list[int]], new_tokens: int) -> list[list[int]]:
        return _greedy(self.pipeline, prompts, new_tokens)

    def decode(self, prompts: list[list[int]], tokens: list[int], steps: int) -> list[list[int]]:
        return _greedy(self._caching, [[*prompt, token] for prompt, token in zip(prompts, tokens, strict=True)], steps)

    def log_probabilities(self, tokens: list[int]) -> list[float]:
        config = genai.GenerationConfig(max_new_tokens=0, echo=True, logprobs=1)
        request = self.pipeline.add_request(0, _tensor(tokens), config)
        while self.pipeline.has_non_finished_requests():
            self.pipeline.step()
        return request.read_all()[0].generated_log_probs[1:]
