import torch
from transformers import AutoModelForCausalLM, GenerationConfig

from genbench.engines import Engine
from genbench.paths import model_folder


class Adapter(Engine):
    def __init__(self, model: str, threads: int, dtype: str, device: str = "cpu") -> None:
        torch.set_num_threads(threads)
        self.model = AutoModelForCausalLM.from_pretrained(model_folder(model), dtype=getattr(torch, dtype)).eval()
        self.model.to(device)
        # A blank config is greedy and has no end-of-text token.
        self.model.generation_config = GenerationConfig()
        self._cached_prompts: list[list[int]] = []

    @torch.inference_mode()
    def generate(self, prompts: list[list[int]], new_tokens: int) -> list[list[int]]:
        ids = torch.tensor(prompts, device=self.model.device)
        out = self.model.generate(ids, attention_mask=torch.ones_like(ids), max_new_tokens=new_tokens, use_cache=True)
        return out[:, ids.shape[1] :].tolist()

    @torch.inference_mode()
    def decode(self, prompts: list[list[int]], tokens: list[int], steps: int) -> list[list[int]]:
        if prompts != self._cached_prompts:
            first = torch.tensor(prompts[:1], device=self.model.device)
            self._cache, self._cached_prompts = (
                self.model(first, use_cache=True, logits_to_keep=1).past_key_values,
                prompts,
            )
            self._cache.batch_repeat_interleave(len(prompts))
        self._cache.crop(len(prompts[0]))
        columns = [torch.tensor(tokens, device=self.model.device)[:, None]]
        for _ in range(steps):
            columns.append(self.model(columns[-1], past_key_values=self._cache, use_cache=True).logits.argmax(-1))
        return torch.cat(columns[1:], dim=1).tolist()

    @torch.inference_mode()
    def log_probabilities(self, tokens: list[int]) -> list[float]:
        ids = torch.tensor(tokens, device=self.model.device)
        logits = self.model(ids[None], use_cache=False).logits[0, :-1].float()
        return (-torch.nn.functional.cross_entropy(logits, ids[1:], reduction="none")).tolist()
