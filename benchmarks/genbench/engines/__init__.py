"""One adapter for each engine. Each imports its library, so only a worker process imports one."""

import time
from abc import ABC, abstractmethod
from typing import Any


class Engine(ABC):
    interruptible = True  # Whether a call that is cut short leaves no work behind.

    @abstractmethod
    def generate(self, prompts: list[list[int]], new_tokens: int) -> list[list[int]]:
        """Greedy continuations of prompts of equal length, going on past the end-of-text token."""

    @abstractmethod
    def log_probabilities(self, tokens: list[int]) -> list[float]:
        """The log-probability of every token but the first."""

    def decode(self, prompts: list[list[int]], tokens: list[int], steps: int) -> list[list[int]]:
        """As `generate`, with one more token on each prompt. It may keep the prompts' KV cache for its next call.

        An engine that can copy a KV cache may give each stream a copy of the first prompt's: decoding costs the same.
        """
        return self.generate([[*prompt, token] for prompt, token in zip(prompts, tokens, strict=True)], steps)

    def time_decoding(self, prompts: list[list[int]], tokens: list[int], steps: int) -> dict[str, Any]:
        """A call of one step is subtracted, and with it whatever the engine spends on the prompts in each call."""

        def timed(steps: int) -> tuple[float, list[list[int]]]:
            start = time.perf_counter()
            replies = self.decode(prompts, tokens, steps)
            return time.perf_counter() - start, replies

        timed(1)  # Fills the cache, and wakes the threads.
        overhead = min(timed(1)[0] for _ in range(2))
        seconds, replies = timed(1 + steps)
        return {"seconds": seconds - overhead, "result": [reply[1:] for reply in replies]}

    def reserve(self, requests: int, tokens: int) -> None:  # noqa: B027 (most engines size nothing in advance)
        """Called, untimed, before `requests` sequences of up to `tokens` each are generated."""

    def warm_up(self) -> None:
        self.generate([[100, 101]], 2)

    def close(self) -> None:  # noqa: B027 (most engines hold nothing that outlives the process)
        pass
