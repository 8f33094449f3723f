"""Runs a converted folder's ranks as threads of the test, which costs no process."""

import threading
from concurrent.futures import ThreadPoolExecutor

import torch

from mtnlg.attention import CausalBatch
from mtnlg.layout import stage_of
from mtnlg.parallel import Parts
from mtnlg.pieces.weights import DTYPES
from mtnlg.source import find_model
from mtnlg_serve.backends.base import BackendOptions, RankLink
from mtnlg_serve.backends.piecewise.onnxruntime_runner import load_sessions


class ThreadGroup:
    def __init__(self, rank, terms, barrier):
        self.rank, self.size, self._terms, self._barrier = rank, len(terms), terms, barrier

    def all_reduce(self, tensor):
        self._terms[self.rank] = tensor.clone()
        self._barrier.wait(60)
        tensor.copy_(sum(self._terms))
        self._barrier.wait(60)


class Ranks:
    def __init__(self, folder, load=load_sessions, step_tokens=80):
        source = find_model(folder)
        made, self.stages = source.pieces, []
        options = BackendOptions(made.dtype, made.quantize, 1, (), 1, step_tokens)
        for stage in range(made.pp):
            terms, barrier, drivers = [None] * made.tp, threading.Barrier(made.tp), []
            for rank in range(made.tp):
                parts = Parts(source.config, ThreadGroup(rank, terms, barrier), dtype=DTYPES[made.dtype])
                link = RankLink(rank, made.tp, stage=stage, stages=made.pp)
                drivers.append(load(source, options, link, parts, stage_of(source.config, made.pp, stage)))
            self.stages.append(drivers)

    def logits(self, ids, rows=None):
        """Of one sequence, over the whole vocabulary."""
        batch, inputs = CausalBatch(1, len(ids)), ids
        for drivers in self.stages:
            with ThreadPoolExecutor(len(drivers)) as pool:
                outputs = [task.result() for task in [pool.submit(driver, inputs, batch, rows) for driver in drivers]]
            inputs = outputs[0]
        return torch.cat(outputs, 1)


def relative_error(actual, expected):
    return ((actual - expected).norm() / expected.norm()).item()
