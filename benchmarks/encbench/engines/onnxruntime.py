from concurrent.futures import ThreadPoolExecutor

import numpy as np
import onnxruntime

from encbench.engines import Inputs, PaddingEncoder
from genbench.convert import converted


class Adapter(PaddingEncoder):
    def __init__(self, model: str, threads: int, file: str, streams: bool = False) -> None:
        """With `streams`, each thread runs a batch of its own."""
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = 1 if streams else threads
        path = converted(model, file, "encbench")
        self.session = onnxruntime.InferenceSession(path, options, ["CPUExecutionProvider"])
        self.map = ThreadPoolExecutor(threads).map if streams else map

    def run(self, batches: list[Inputs]) -> list[np.ndarray]:
        return list(self.map(lambda inputs: self.session.run(None, inputs)[0], batches))
