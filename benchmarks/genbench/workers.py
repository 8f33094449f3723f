"""Engines in child processes, of which only one runs at a time."""

import json
import os
import signal
import subprocess
from contextlib import suppress
from pathlib import Path
from typing import Any

from genbench.paths import BENCHMARKS, FOLDER_VARIABLE, model_cache, model_folder
from genbench.roofline import Shape
from genbench.settings import NO_TELEMETRY, REFERENCE, Setting
from genbench.workloads import Workload


class EngineError(Exception):
    pass


class Worker:
    def __init__(self, setting: Setting, model: str, threads: int) -> None:
        if not setting.python.exists():
            raise EngineError("not installed: run benchmarks/setup_peers.sh")
        arguments = json.dumps({"model": model, "threads": threads, **setting.options})
        env = {"PYTHONPATH": os.pathsep.join(filter(None, [str(BENCHMARKS), os.environ.get("PYTHONPATH")]))}
        env |= {"OMP_NUM_THREADS": str(threads), "MKL_NUM_THREADS": str(threads), **NO_TELEMETRY, **setting.env}
        env[FOLDER_VARIABLE] = str(model_folder(model))
        log_path = model_cache(model) / f"{setting.name.replace(' ', '-')}.log"
        self.shown_log = Path("~") / log_path.relative_to(Path.home())
        with log_path.open("w") as log:
            # A group of its own lets a signal reach the engine's children too. It stays in our session, so that the
            # kernel hangs it up if we are killed while it is stopped.
            self.process = subprocess.Popen(
                [setting.python, "-m", "genbench.serve", setting.adapter, arguments],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=log,
                text=True,
                env=os.environ | env,
                process_group=0,
            )

    def _signal(self, number: int) -> None:
        with suppress(ProcessLookupError):
            os.killpg(self.process.pid, number)

    def send(self, request: dict[str, Any]) -> None:
        self._signal(signal.SIGCONT)
        with suppress(BrokenPipeError):  # The next `receive` reports the death.
            print(json.dumps(request), file=self.process.stdin, flush=True)

    def receive(self) -> dict[str, Any]:
        assert self.process.stdout
        line = self.process.stdout.readline()
        if not line:
            raise EngineError(f"exited with status {self.process.wait()}; see {self.shown_log}")
        reply = json.loads(line)
        if "error" in reply:
            raise EngineError(f"{reply['error'].splitlines()[0]}; see {self.shown_log}")
        self._signal(signal.SIGSTOP)  # Thread pools spin while they wait, which would slow the next engine.
        return reply

    def close(self) -> None:
        self._signal(signal.SIGCONT)
        with suppress(subprocess.TimeoutExpired):
            self.process.communicate(timeout=5)
        self._signal(signal.SIGKILL)
        self.process.wait()


def _available_bytes() -> int:
    lines = Path("/proc/meminfo").read_text().splitlines()
    return next(int(line.split()[1]) * 1024 for line in lines if line.startswith("MemAvailable"))


class Workers:
    """The engines of one model: each is loaded on first use and kept while memory allows."""

    def __init__(self, model: str, shape: Shape, threads: int) -> None:
        self.model, self.shape, self.threads = model, shape, threads
        self.loaded: dict[str, Worker] = {}

    def _load(self, setting: Setting) -> None:
        # Weights, their repacked copy and the cache, with room left for the mapped files of the other engines.
        needed = (self.shape.layer_weights(tokens=10**6) + self.shape.head_weights) * (6 if setting == REFERENCE else 4)
        while self.loaded and _available_bytes() < needed:
            self.loaded.popitem()[1].close()
        self.loaded[setting.name] = Worker(setting, self.model, self.threads)
        self.loaded[setting.name].receive()

    def _call(self, setting: Setting, method: str, *arguments: Any, time_limit: float = 0) -> dict[str, Any]:
        try:
            if setting.name not in self.loaded:
                self._load(setting)
            self.loaded[setting.name].send({"method": method, "arguments": arguments, "time_limit": time_limit})
            return self.loaded[setting.name].receive()
        except EngineError:
            self.unload(setting)
            raise

    def seconds(self, setting: Setting, workload: Workload, seed: str, time_limit: float = 0) -> float:
        """With a `time_limit`, an answer above it is only a lower bound."""
        prompts = workload.prompts(self.shape.vocabulary, seed)
        if workload.decode_only:
            # The same prompts in every round, so that each engine computes them once. Their next tokens are new.
            cached, tokens = workload.prompts(self.shape.vocabulary, "cached"), [prompt[0] for prompt in prompts]
            reply = self._call(setting, "time_decoding", cached, tokens, workload.new_tokens)["result"]
        else:
            self._call(setting, "reserve", workload.requests, workload.context)
            reply = self._call(setting, "generate", prompts, workload.new_tokens, time_limit=time_limit)
        if time_limit and reply["result"] is None:
            return reply["seconds"]
        lengths = [len(tokens) for tokens in reply["result"]]
        if lengths != [workload.new_tokens] * workload.requests:
            raise EngineError(f"asked for {workload.requests} x {workload.new_tokens} tokens, got {lengths}")
        return reply["seconds"]

    def log_probabilities(self, setting: Setting, tokens: list[int]) -> list[float]:
        values = self._call(setting, "log_probabilities", tokens)["result"]
        if len(values) != len(tokens) - 1:
            raise EngineError(f"asked for {len(tokens) - 1} log-probabilities, got {len(values)}")
        return values

    def unload(self, setting: Setting) -> None:
        if worker := self.loaded.pop(setting.name, None):
            worker.close()

    def close(self) -> None:
        while self.loaded:
            self.loaded.popitem()[1].close()
