import numpy as np
import torch
from transformers import AutoModel

from encbench.engines import Encoder
from encbench.sentences import Texts
from genbench.paths import model_folder


class Adapter(Encoder):
    """The reference for the others' results: one text at a time, with nothing padded or changed."""

    def __init__(self, model: str, threads: int) -> None:
        self.model = AutoModel.from_pretrained(model_folder(model), dtype=torch.float32)

    @torch.inference_mode()
    def embed(self, texts: Texts, batch_tokens: int) -> np.ndarray:
        return np.stack([self.model(torch.tensor([text])).last_hidden_state[0].mean(0).numpy() for text in texts])
