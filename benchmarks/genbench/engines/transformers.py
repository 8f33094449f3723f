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

    @torch.inference_mode()
    def generate(self, prompts: list[list[int]], new_tokens: int) -> list[list[int]]:
        ids = torch.tensor(prompts, device=self.model.device)
        out = self.model.generate(ids, attention_mask=torch.ones_like(ids), max_new_tokens=new_tokens, use_cache=True)
        return out[:, ids.shape[1] :].tolist()

    @torch.inference_mode()
    def log_probabilities(self, tokens: list[int]) -> list[float]:
        ids = torch.tensor(tokens, device=self.model.device)
        logits = self.model(ids[None], use_cache=False).logits[0, :-1].float()
        return (-torch.nn.functional.cross_entropy(logits, ids[1:], reduction="none")).tolist()
