"""The planner against published training runs, all on A100 80 GB GPUs. Prints the tables of docs/planning.md.

Micro-batches and interleaving of arXiv 2104.04473's table 1 are those of Megatron-LM's examples/sc21/run_table_1.sh.
Where a source gives none, both are 1.
"""

import statistics
from dataclasses import astuple, dataclass

import numpy as np

from mtnlg.presets import PRESETS
from mtnlg_train.config.recipe import Recipe
from mtnlg_train.planner.hardware import GPUS
from mtnlg_train.planner.timing import FITTED, Efficiency, Software, step_time


@dataclass(frozen=True)
class Run:
    source: str
    model: str
    gpus: int
    tp: int
    pp: int
    batch: int
    micro_batch: int = 1
    interleave: int = 1
    tflops: float = 0  # For each GPU, recomputation included. A source gives this or the seconds.
    seconds: float = 0
    selective: bool = False  # With sequence parallelism, and otherwise full recomputation.
    zero: int = 1

    @property
    def published(self):
        c = PRESETS[self.model]
        s, h = c.context, c.hidden
        flops = 96 * self.batch * s * c.layers * h**2 * (1 + s / (6 * h) + c.vocab / (16 * c.layers * h))
        return self.seconds or flops / (self.gpus * self.tflops * 1e12)

    def predicted(self, efficiency=FITTED):
        recipe = Recipe(
            **{key: getattr(self, key) for key in ("model", "tp", "pp", "batch", "micro_batch", "interleave", "zero")},
            data=[],
            steps=1,
            dp=self.gpus // (self.tp * self.pp),
            precision="fp16",
            dropout=0.1,
            sequence_parallel=self.selective,
            recompute="selective" if self.selective else "full",
        )
        megatron = Software(
            fused_kernels=False,
            overlapped_all_reduce=self.source == "B",
            overlapped_reduction=False,
            scattered_messages=True,
        )
        return step_time(PRESETS[self.model], recipe, GPUS["a100-80gb"], megatron, efficiency).total

    @property
    def error(self):
        return self.predicted() / self.published - 1


CALIBRATION = [
    Run("A1", "gpt-1.7b", 32, 1, 1, 512, 16, tflops=137),
    Run("B", "gpt-22b", 8, 8, 1, 4, 4, seconds=1.42),
    Run("A1", "gpt-1008b", 3072, 8, 64, 3072, tflops=163),
]
HELD_OUT = [
    Run("A1", "gpt-3.6b", 64, 2, 1, 512, 16, tflops=138),
    Run("A1", "gpt-7.5b", 128, 4, 1, 512, 16, tflops=142),
    Run("A1", "gpt-18.4b", 256, 8, 1, 1024, 8, tflops=135),
    Run("A1", "gpt-39.1b", 512, 8, 2, 1536, 4, tflops=138),
    Run("A1", "gpt-76.1b", 1024, 8, 4, 1792, 2, 3, tflops=140),
    Run("A1", "gpt-145.6b", 1536, 8, 8, 2304, 2, 2, tflops=148),
    Run("A1", "gpt-310.1b", 1920, 8, 16, 2160, 1, 2, tflops=155),
    Run("A1", "gpt-529.6b", 2520, 8, 35, 2520, 1, 3, tflops=163),
    *(Run("A2", "gpt3-175b", n, 8, 12, 1536, tflops=t) for n, t in ((384, 153), (768, 149), (1536, 141))),
    *(Run("A2", "gpt-529.6b", n, 8, 35, 2240, tflops=t) for n, t in ((560, 171), (1120, 167), (2240, 159))),
    Run("B", "gpt-22b", 8, 8, 1, 4, 4, seconds=1.10, selective=True),
    Run("B", "gpt3-175b", 64, 8, 8, 64, 1, 3, seconds=18.13),
    Run("B", "gpt3-175b", 64, 8, 8, 64, 1, 3, seconds=13.75, selective=True),
    Run("B", "gpt-529.6b", 280, 8, 35, 280, 1, 3, seconds=49.05),
    Run("B", "gpt-529.6b", 280, 8, 35, 280, 1, 3, seconds=37.83, selective=True),
    Run("B", "gpt-1008b", 512, 8, 64, 512, seconds=94.42),
    Run("B", "gpt-1008b", 512, 8, 64, 512, seconds=71.49, selective=True),
    *(Run("C", "mt-nlg-530b", n, 8, 35, 1920, seconds=s) for n, s in ((2240, 60.1), (2800, 50.2), (3360, 44.4))),
]
ZERO_3 = [
    Run("A2", "gpt3-175b", 384, 1, 1, 1536, 4, tflops=144, zero=3),
    Run("A2", "gpt3-175b", 768, 1, 1, 1536, 2, tflops=88, zero=3),
    Run("A2", "gpt3-175b", 1536, 1, 1, 1536, 1, tflops=44, zero=3),
    Run("A2", "gpt-529.6b", 640, 1, 1, 2560, 4, tflops=138, zero=3),
    Run("A2", "gpt-529.6b", 1120, 1, 1, 2240, 2, tflops=98, zero=3),
    Run("A2", "gpt-529.6b", 2240, 1, 1, 2240, 1, tflops=48, zero=3),
]


def calibrate():
    """The three efficiencies that make the three calibration runs exact. Time is nearly linear in their inverses."""

    def errors(inverses):
        return np.array([run.predicted(Efficiency(*1 / inverses)) / run.published - 1 for run in CALIBRATION])

    inverses = np.ones(3)
    for _ in range(5):
        jacobian = np.array([(errors(inverses + delta) - errors(inverses)) / 1e-4 for delta in np.eye(3) * 1e-4]).T
        inverses -= np.linalg.solve(jacobian, errors(inverses))
    return Efficiency(*(round(1 / inverse, 3) for inverse in inverses.tolist()))


def median_error(runs):
    return statistics.median(abs(run.error) for run in runs)


def table(runs):
    head = "Source | Model | GPUs | tp x pp | Batch | Micro-batch | Interleave | Recompute"
    head += " | Published, s | Predicted, s | Error"
    rows = [
        f"{run.source} | {run.model} | {run.gpus} | {run.tp} x {run.pp} | {run.batch} | {run.micro_batch} | "
        f"{run.interleave} | {'selective' if run.selective else 'full'} | {run.published:.2f} | "
        f"{run.predicted():.2f} | {round(run.error, 3) + 0:+.1%}"
        for run in runs
    ]
    return "\n".join([f"| {head} |", "|---" * 11 + "|", *(f"| {row} |" for row in rows)])


if __name__ == "__main__":
    print(f"Fitted efficiencies of matmuls, memory and links: {astuple(calibrate())}\n\n{table(CALIBRATION)}")
    for name, runs in (("Held out", HELD_OUT), ("ZeRO-3", ZERO_3)):
        print(f"\n{name}: median error {median_error(runs):.1%}\n\n{table(runs)}")
