"""One adapter for each engine. Each imports its library, so only a worker process imports one."""

from abc import ABC, abstractmethod


class Engine(ABC):
    interruptible = True  # Whether a call that is cut short leaves no work behind.

    @abstractmethod
    def generate(self, prompts: list[list[int]], new_tokens: int) -> list[list[int]]:
        """Greedy continuations of prompts of equal length, going on past the end-of-text token."""

    @abstractmethod
    def log_probabilities(self, tokens: list[int]) -> list[float]:
        """The log-probability of every token but the first."""

    def warm_up(self) -> None:
        self.generate([[100, 101]], 2)

    def close(self) -> None:  # noqa: B027 (most engines hold nothing that outlives the process)
        pass
