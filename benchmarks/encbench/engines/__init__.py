"""One adapter for each engine. Each imports its library, so only a worker process imports one."""

import time
from abc import ABC, abstractmethod
from typing import Any

import numpy as np

from encbench.sentences import Texts

INPUTS = ("ids", "mask", "segments")
Inputs = dict[str, np.ndarray]


class Encoder(ABC):
    interruptible = False
    arithmetic = ""  # What the engine says that its matmuls use, where it says.

    @abstractmethod
    def embed(self, texts: Texts, batch_tokens: int) -> np.ndarray:
        """The mean of each text's final states."""

    def time_calls(self, calls: list[Texts], batch_tokens: int, wake: bool) -> dict[str, Any]:
        if wake:  # The threads were stopped while the other engines ran.
            self.embed(calls[0][:2], batch_tokens)
        seconds, vectors = [], []
        for texts in calls:
            start = time.perf_counter()
            vectors.append(self.embed(texts, batch_tokens))
            seconds.append(time.perf_counter() - start)
        return {"seconds": seconds, "vectors": np.concatenate(vectors).tolist(), "arithmetic": self.arithmetic}

    def warm_up(self) -> None:  # noqa: B027 (each workload has an untimed pass of its own)
        pass

    def close(self) -> None:  # noqa: B027
        pass


class PaddingEncoder(Encoder):
    """Sorts the texts by length, and cuts them into padded batches of up to `batch_tokens`."""

    @abstractmethod
    def run(self, batches: list[Inputs]) -> list[np.ndarray]: ...

    def embed(self, texts: Texts, batch_tokens: int) -> np.ndarray:
        order = sorted(range(len(texts)), key=lambda number: -len(texts[number]))
        batches, left = [], [texts[number] for number in order]
        while left:
            count = max(1, batch_tokens // len(left[0]))
            batches.append(padded(left[:count]))
            del left[:count]
        return np.concatenate(self.run(batches))[np.argsort(order)]


def padded(texts: Texts) -> Inputs:
    ids, mask, segments = np.zeros((3, len(texts), max(map(len, texts))), np.int64)
    for row, text in enumerate(texts):
        ids[row, : len(text)], mask[row, : len(text)] = text, 1
    return dict(zip(INPUTS, (ids, mask, segments), strict=True))
