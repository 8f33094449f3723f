"""Runs the kernels in FOLDER over every shape and precision, each buffer in an allocation that the sanitizer guards.

python sanitized_serving.py FOLDER VARIANT [overflow]
"""

import gc
import sys
from pathlib import Path

import torch

from mtnlg_serve.backends.base import Cut, Draw, Span, Step
from mtnlg_serve.backends.cpu import library, memory
from support.cpu_models import (
    ENCODER_SHAPES,
    NEOX_SHAPES,
    PRECISIONS,
    READING_TOKENS,
    SHAPES,
    STEP_TOKENS,
    RandomModel,
    load,
    on_ranks,
    random_reading,
    random_tokens,
    scattered_logits,
)

folder, variant, *overflow = sys.argv[1:]
library.FOLDER = Path(folder)


def guarded(self, count):
    self._regions.append(torch.zeros(count, dtype=torch.uint8))
    return self._regions[-1]


def exercise(backend, config):
    gc.collect()  # Frees whatever only a raw pointer refers to.
    scattered_logits(backend, [random_tokens(length) for length in (1, 40)], seed=0)
    pages = range(53, 64)
    backend.forward(Step(random_tokens(STEP_TOKENS), [Span(0, STEP_TOKENS, pages)], range(STEP_TOKENS)))
    backend.forward(Step([130], [Span(config.context - 1, 1, pages)], []))
    logits = backend.forward(Step([0] * STEP_TOKENS, [Span(0, 1, [63])] * STEP_TOKENS, range(STEP_TOKENS)))
    logits.best([Draw(STEP_TOKENS - 1, temperature, 1, -1.0) for temperature in (0, 1)])
    logits.mass([Cut(STEP_TOKENS - 1, 1, 0)])


def exercise_encoder(encoder, config):
    gc.collect()
    encoder.read(random_reading(READING_TOKENS - config.context, config.context))
    encoder.read(random_reading(*[1] * 9, 33)._replace(rows=[41]))


memory.Arena.bytes = guarded
torch.set_num_threads(1)
gc.freeze()
if overflow:
    backend = load(RandomModel(SHAPES["gpt"]), variant, "fp32")
    backend._step.cache_pages += 1
    backend.forward(Step([1], [Span(0, 1, [64])], []))
for precision in PRECISIONS:
    for config in SHAPES.values():
        exercise(load(RandomModel(config), variant, precision, threads=2), config)
    llama = RandomModel(SHAPES["llama"])
    on_ranks(3, lambda link, at=precision, model=llama: exercise(load(model, variant, at, link=link), model.config))
exercise(load(RandomModel(NEOX_SHAPES["few turn"]), variant, "int8"), NEOX_SHAPES["few turn"])
for precision in ("fp32", "int8"):
    for config in (ENCODER_SHAPES["pre-norm"], ENCODER_SHAPES["wide heads"]):
        exercise_encoder(load(RandomModel(config), variant, precision, threads=2), config)
print("finished")
