"""What the engines are asked to do."""

import random
from dataclasses import dataclass, replace


@dataclass(frozen=True)
class Workload:
    requests: int
    prompt_tokens: int
    new_tokens: int
    # Below this fraction, a probe no longer runs the same kernels in the same mix as the whole workload.
    smallest_probe: float = 1.0

    @property
    def counted_tokens(self) -> int:
        """New tokens, or prompt tokens where the workload is only a prompt."""
        return self.requests * (self.prompt_tokens if self.new_tokens == 1 else self.new_tokens)

    def probe(self, fraction: float) -> "Workload":
        fraction = min(1.0, max(fraction, self.smallest_probe))
        return replace(
            self,
            prompt_tokens=round(self.prompt_tokens * fraction),
            new_tokens=max(1, round(self.new_tokens * fraction)),
        )

    def prompts(self, vocabulary: int, seed: str) -> list[list[int]]:
        generator = random.Random(seed)
        return [generator.choices(range(vocabulary), k=self.prompt_tokens) for _ in range(self.requests)]


WORKLOADS = {
    "single": Workload(requests=1, prompt_tokens=32, new_tokens=128, smallest_probe=1 / 16),
    "batch": Workload(requests=16, prompt_tokens=128, new_tokens=64, smallest_probe=1 / 16),
    "prefill": Workload(requests=1, prompt_tokens=512, new_tokens=1, smallest_probe=1 / 4),
}
