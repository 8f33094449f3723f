"""One Markdown file, rewritten whenever a part starts or ends."""

import math
import platform
import time
from collections.abc import Iterator, Sequence
from importlib import metadata
from pathlib import Path

from gpucheck.host import Host
from mtnlg.utils.gpus import describe_driver

_PACKAGES = ("torch", "triton", "deepspeed", "pydantic", "transformers", "pytest")
_LOG_LINES = 150


class Report:
    def __init__(self, path: Path, host: Host, names: Sequence[str]) -> None:
        self._path, self._host, self._date = path, host, time.strftime("%Y-%m-%d %H:%M %Z")
        self._states = dict.fromkeys(names, ("not run", 0.0))
        self._versions = dict(zip(_PACKAGES, map(_version, _PACKAGES), strict=True))
        path.parent.mkdir(parents=True, exist_ok=True)
        print("\n".join(self._machine()), end="\n\n", flush=True)
        self._write()

    @property
    def passed(self) -> bool:
        return all(status == "passed" for status, _ in self._states.values())

    def log(self, name: str) -> Path:
        return self._host.scratch / f"{name.replace('/', '-')}.log"

    def update(self, name: str, status: str, seconds: float = 0.0) -> None:
        self._states[name] = status, seconds
        if status != "running":
            print(f"{name:<30}{status:<12}{seconds:4.0f} s  {self._finding(name)}", flush=True)
        self._write()

    def summary(self) -> str:
        others = [f"{name} ({status})" for name, (status, _) in self._states.items() if status != "passed"]
        count = f"{len(self._states) - len(others)} of {len(self._states)} parts passed."
        speeds = _table(("Speed", "Measured", "Target on one H100", "Met"), list(self._speeds()))
        return "\n\n".join(filter(None, [speeds, count + f" The others: {', '.join(others)}." * bool(others)]))

    def _machine(self) -> Iterator[str]:
        host = self._host
        if host.card:
            yield f"{host.gpus} x {host.card.name}, {host.card.memory / 2**30:.0f} GiB. {describe_driver()}."
        else:
            yield "A rehearsal on the CPU, at toy size in Triton's interpreter. It says nothing of any GPU."
        found = [f"{name} {version}" for name, version in self._versions.items() if version]
        yield f"{self._date}. Python {platform.python_version()}, {', '.join(found)}."
        if missing := [name for name, version in self._versions.items() if not version]:
            yield f"This Python lacks {', '.join(missing)}, so some parts will fail. See `make gpu-wheels`."

    def _speeds(self) -> Iterator[tuple[str, ...]]:
        """Each row whose figures have been measured."""
        figures, card = self._host.figures(), self._host.card

        def of(name: str) -> float:
            return figures.get(name, math.nan)

        bandwidth, peak, single = of("peak bytes/s"), of("peak FLOP/s"), of("bf16 1 stream tokens/s")
        read, greedy, top_p = of("bytes a token"), of("greedy tokens/s"), of("top-p tokens/s")
        rows = [
            ("Peak: memory", bandwidth / 1e9, "{:,.0f} GB/s", None),
            ("Peak: bf16 matmul", peak / 1e12, "{:,.0f} TFLOP/s", None),
            ("8B Llama, 1 stream, bf16", single, "{:,.1f} tokens/s", None),
            ("... of the memory limit", single * read / bandwidth, "{:.0%}", 0.75),
            ("... int8, to bf16", of("int8 1 stream tokens/s") / single, "{:.2f}x", 1.6),
            ("... int4, to bf16", of("int4 1 stream tokens/s") / single, "{:.2f}x", 2.3),
            ("... on all GPUs, to one", of("tp 1 stream tokens/s") / single, "{:.2f}x", None),
            ("Prefill of 8,192, of the matmul peak", of("prefill FLOP/s") / peak, "{:.0%}", 0.55),
            ("256 streams, greedy", greedy, "{:,.0f} tokens/s", None),
            ("... top-p, to greedy", top_p / greedy, "{:.0%}", 0.9),
            ("`megatron-1.2b` training, utilisation", of("training utilisation"), "{:.0%}", 0.45),
            ("... of the matmul peak", of("training FLOP/s a GPU") / peak, "{:.0%}", None),
        ]
        for label, value, form, target in rows:
            if not math.isnan(value):
                verdict = ("yes" if value >= target else "NO") if target and card and "H100" in card.name else ""
                yield label, form.format(value), form.format(target) if target else "", verdict

    def _lines(self, name: str) -> list[str]:
        log = self.log(name)
        return log.read_text(errors="replace").strip().splitlines() if log.exists() else []

    def _finding(self, name: str) -> str:
        return "".join(self._lines(name)[-1:])[:300] if self._states[name][0] in ("passed", "FAILED") else ""

    def _write(self) -> None:
        rows = [(name, status, f"{took:.0f}", self._finding(name)) for name, (status, took) in self._states.items()]
        blocks = ["# gpu-check", *self._machine(), self.summary(), _table(("Part", "Status", "Seconds", "Found"), rows)]
        for name in self._states:
            if lines := self._lines(name):
                if len(lines) > 2 * _LOG_LINES:
                    lines[_LOG_LINES:-_LOG_LINES] = ["..."]
                blocks += [f"## {name}", "\n".join(["````text", *lines, "````"])]
        self._path.write_text("\n\n".join(blocks) + "\n")


def _version(package: str) -> str | None:
    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:
        return None


def _table(heading: Sequence[str], rows: Sequence[Sequence[str]]) -> str:
    lines = [heading, ["---"] * len(heading), *rows] if rows else []
    return "\n".join(f"| {' | '.join(cell.replace('|', '/') for cell in line)} |" for line in lines)
