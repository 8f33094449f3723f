from typing import Any

import numpy as np

from encbench.engines import Encoder
from encbench.sentences import Texts
from mtnlg_serve import LLM


class Adapter(Encoder):
    def __init__(self, model: str, **options: Any) -> None:
        self.llm = LLM(model, backend="cpu", **options)

    def embed(self, texts: Texts, batch_tokens: int) -> np.ndarray:
        return self.llm.embed(texts)

    def close(self) -> None:
        self.llm.close()
