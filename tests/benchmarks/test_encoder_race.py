from types import SimpleNamespace

import numpy as np
import pytest

from encbench.race import Entry, Race, render
from genbench.settings import OURS
from genbench.workers import EngineError


def test_the_ratio_is_to_the_best_timed_peer_of_the_same_precision_or_to_fp32_for_bf16():
    times = {
        (OURS, "int8"): [1, 2, 9],
        (OURS, "bf16"): [4],
        ("openvino", "int8"): [3],
        ("onnxruntime", "int8"): [5],
        ("openvino", "bf16"): [60],
        ("onnxruntime", "fp32"): [5],
    }
    entries = [Entry(key[0], " ".join(key), key[1], "single", rounds=rounds) for key, rounds in times.items()]
    assert render(entries).splitlines()[-2:] == [
        "- int8, single: 1.50x the speed of openvino int8",
        "- bf16, single: 1.25x the speed of onnxruntime fp32",
    ]


@pytest.mark.parametrize("vector", [[0, 1], [float("nan"), 1]])
def test_an_engine_that_computes_something_else_gets_no_time(vector):
    race = Race("model", 1, {"single": [[[1]]]}, print)
    reply = {"result": {"seconds": [1], "vectors": [vector], "arithmetic": ""}}
    race._workers["peer"] = SimpleNamespace(send=lambda _: None, receive=lambda: reply)
    race._expected["single"] = np.array([[1, 0]])
    with pytest.raises(EngineError, match="differ from the reference"):
        race._timed_call(Entry("openvino", "peer", "int8", "single"), 128)
