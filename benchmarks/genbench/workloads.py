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
    counts_prompt: bool = False  # Whether its rate is in prompt tokens, and not in new ones.
    decode_only: bool = False  # Whether the prompts are in the KV cache before the clock starts.

    @property
    def counted_tokens(self) -> int:
        return self.requests * (self.prompt_tokens if self.counts_prompt else self.new_tokens)

    @property
    def context(self) -> int:
        """What one request needs. Timing only the decoding takes two more tokens: see `Engine.time_decoding`."""
        return self.prompt_tokens + self.new_tokens + 2 * self.decode_only

    def probe(self, fraction: float) -> "Workload":
        fraction = min(1.0, max(fraction, self.smallest_probe))
        return replace(
            self,
            prompt_tokens=self.prompt_tokens if self.decode_only else round(self.prompt_tokens * fraction),
            new_tokens=max(1, round(self.new_tokens * fraction)),
        )

    def prompts(self, vocabulary: int, seed: str) -> list[list[int]]:
        generator = random.Random(seed)
        return [generator.choices(range(vocabulary), k=self.prompt_tokens) for _ in range(self.requests)]


WORKLOADS = {
    "single": Workload(requests=1, prompt_tokens=32, new_tokens=128, smallest_probe=1 / 16),
    "batch": Workload(requests=16, prompt_tokens=128, new_tokens=64, smallest_probe=1 / 16),
    "prefill": Workload(requests=1, prompt_tokens=512, new_tokens=1, smallest_probe=1 / 4, counts_prompt=True),
}
LONG_WORKLOADS = {  # For the models whose context allows them.
    "passage": Workload(requests=1, prompt_tokens=4096, new_tokens=32, smallest_probe=1 / 2, counts_prompt=True),
    "deep": Workload(requests=4, prompt_tokens=2048, new_tokens=64, smallest_probe=1 / 8, decode_only=True),
}
ALL_WORKLOADS = WORKLOADS | LONG_WORKLOADS
