from typing import Any

import numpy as np
import openvino
import openvino_genai as genai

from genbench.convert import converted
from genbench.engines import Engine

KV_BLOCKS = 160  # Of 32 tokens: room for the whole batch workload, so that nothing is preempted or reallocated.


def _tensor(tokens: list[int]) -> openvino.Tensor:
    return openvino.Tensor(np.array([tokens], dtype=np.int64))


class Adapter(Engine):
    def __init__(self, model: str, threads: int, properties: dict[str, Any]) -> None:
        scheduler = genai.SchedulerConfig()
        scheduler.num_kv_blocks = KV_BLOCKS
        scheduler.max_num_batched_tokens = 512  # The default would cut the prefill workload in two.
        scheduler.enable_prefix_caching = False
        # A mapped file may be paged out while the others run.
        properties = {"INFERENCE_NUM_THREADS": threads, "ENABLE_MMAP": False, **properties}
        self.pipeline = genai.ContinuousBatchingPipeline(
            converted(model, "openvino-int8"), scheduler, "CPU", properties
        )

    def generate(self, prompts: list[list[int]], new_tokens: int) -> list[list[int]]:
        config = genai.GenerationConfig(max_new_tokens=new_tokens, ignore_eos=True)
        results = self.pipeline.generate([_tensor(prompt) for prompt in prompts], [config] * len(prompts))
        return [result.m_generation_ids[0] for result in results]

    def log_probabilities(self, tokens: list[int]) -> list[float]:
        config = genai.GenerationConfig(max_new_tokens=0, echo=True, logprobs=1)
        request = self.pipeline.add_request(0, _tensor(tokens), config)
        while self.pipeline.has_non_finished_requests():
            self.pipeline.step()
        return request.read_all()[0].generated_log_probs[1:]
