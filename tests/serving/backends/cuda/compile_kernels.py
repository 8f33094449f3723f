"""Compiles the kernels for a GPU that is not there, with the arguments that their launchers really pass.

Usage: compile_kernels.py CAPABILITY [--all]. Prints a line of JSON for each kernel.
"""

import itertools
import json
import sys

import torch
import triton
from triton.backends.compiler import GPUTarget

from mtnlg.model.attention import AttentionSpec
from mtnlg_serve.backends.cuda.kernels import attention, matmul, rope_and_cache, sampling


class AbsentGpu:
    def get_current_device(self):
        return 0

    def get_current_stream(self, device):
        return 0

    def get_current_target(self):
        return GPUTarget("cuda", int(sys.argv[1]), 32)


def compile_instead(kernel, grid):
    def launch(*args, **options):
        compiled = kernel.warmup(*args, grid=grid, **options)
        sizes = {"shared": compiled.metadata.shared, "cubin": len(compiled.asm["cubin"])}
        print(json.dumps({"kernel": compiled.name, "dtype": str(args[0].dtype), **sizes, **options}), flush=True)

    return launch


def attend(dtype, size, group, rows, splits, window=None):
    numbers, query = torch.zeros(2, dtype=torch.int64), torch.zeros(2, group, size, dtype=dtype)
    tiles = attention.Tiles(numbers, numbers, numbers, numbers, rows, splits)
    attention.attend(AttentionSpec(0, group, 1, size, 1.0, window), query, query, query, numbers, tiles)


def attend_both_ways(dtype, size, rows):
    numbers, query = torch.zeros(2, dtype=torch.int64), torch.zeros(2, 12, size, dtype=dtype)
    tiles = attention.Tiles(numbers, numbers, numbers, None, rows, 1, numbers)
    attention.attend(AttentionSpec(0, 12, 12, size, 1.0, None), query, query, query, numbers, tiles)


def multiply(dtype, stored, tokens):
    values = torch.zeros(300, 256 if stored == torch.uint8 else 512, dtype=stored)
    matrix = matmul.Matrix(values, None if stored == dtype else torch.zeros(8, 300))
    inputs, bias = torch.zeros(tokens, 512, dtype=dtype), torch.zeros(300, dtype=dtype)
    matmul.matmul(inputs, matrix, *((None, torch.float32) if stored == dtype else (bias, dtype)))


def main():
    triton.runtime.driver.set_active(AbsentGpu())
    triton.JITFunction.__getitem__ = compile_instead
    numbers, qkv = torch.zeros(2, dtype=torch.int64), torch.zeros(2, 3, 152, dtype=torch.bfloat16)
    rope_and_cache.rope(qkv, qkv, numbers, torch.zeros(8, 152))
    rope_and_cache.write_cache(qkv, qkv, qkv, qkv, numbers)
    sampling.find_best(torch.zeros(1, 50257), 0, torch.zeros(1, 8, dtype=torch.float64))
    sampling.find_mass(torch.zeros(1, 50257), torch.zeros(1, 3, dtype=torch.float64))
    attend(torch.float16, 152, 1, 16, 16)
    attend(torch.bfloat16, 160, 4, 64, 1)
    attend_both_ways(torch.float16, 64, 64)
    multiply(torch.bfloat16, torch.int8, 128)
    multiply(torch.float16, torch.uint8, 1)
    multiply(torch.bfloat16, torch.bfloat16, 1)  # The head.
    if "--all" in sys.argv:  # Some minutes.
        attend(torch.bfloat16, 12, 1, 16, 1, window=1)  # Triton compiles an argument of 1 as a constant.
        for dtype in (torch.bfloat16, torch.float32):
            for size, (rows, splits) in itertools.product((64, 128, 160, 256), ((16, 16), (64, 1))):
                attend(dtype, size, 3, rows, splits)
            for size, rows in itertools.product((32, 64), (16, 64)):
                attend_both_ways(dtype, size, rows)
            for stored, tokens in itertools.product((torch.int8, torch.uint8, dtype), (1, 128, 512)):
                multiply(dtype, stored, tokens)


if __name__ == "__main__":
    main()
