import numpy as np
import openvino

from encbench.engines import INPUTS, Inputs, PaddingEncoder
from genbench.convert import converted


class Adapter(PaddingEncoder):
    def __init__(self, model: str, threads: int, file: str, precision: str, streams: bool, length: int = 0) -> None:
        """With a `length`, the model is compiled for one text of just that many tokens."""
        core = openvino.Core()
        network = core.read_model(converted(model, file, "encbench") / "model.xml")
        if length:
            network.reshape({name: [1, length] for name in INPUTS})
        settings = {"INFERENCE_NUM_THREADS": threads, "INFERENCE_PRECISION_HINT": precision}
        # On few cores, the throughput hint alone settles for one stream.
        hints = (
            {"PERFORMANCE_HINT": "THROUGHPUT", "NUM_STREAMS": threads} if streams else {"PERFORMANCE_HINT": "LATENCY"}
        )
        self.compiled = core.compile_model(network, "CPU", settings | hints)
        self.request = self.compiled.create_infer_request()
        self.queue = openvino.AsyncInferQueue(self.compiled) if streams else None

    @property
    def arithmetic(self) -> str:
        layers = [layer.get_rt_info() for layer in self.compiled.get_runtime_model().get_ops()]
        matmuls = [layer for layer in layers if layer["layerType"].astype(str) == "FullyConnected"]
        return ", ".join(sorted({layer["primitiveType"].astype(str) for layer in matmuls}))

    def run(self, batches: list[Inputs]) -> list[np.ndarray]:
        if self.queue is None:
            return [self.request.infer(inputs, share_inputs=True)[0] for inputs in batches]
        results: dict[int, np.ndarray] = {}

        def keep(request: openvino.InferRequest, number: int) -> None:
            results[number] = request.get_output_tensor(0).data.copy()

        self.queue.set_callback(keep)
        for number, inputs in enumerate(batches):
            self.queue.start_async(inputs, number, share_inputs=True)
        self.queue.wait_all()
        return [results[number] for number in range(len(batches))]
