"""Whether a model fits in memory, and how large a cache fits beside it."""

from __future__ import annotations

from collections.abc import Sequence

from mtnlg.config import ModelConfig
from mtnlg.errors import MtnlgError
from mtnlg.layout import heads_of
from mtnlg.sharding import parameter_count
from mtnlg_serve.settings import Settings

_BYTES = {"fp32": 4.0, "bf16": 2.0, "fp16": 2.0, "int8": 1.1, "int4": 0.6}
_USUAL_HOST_CACHE_BYTES = 4 << 30  # The prefix cache fills whatever it is given, in time.
_SMALLEST_DEFAULT_CACHE = 1024  # Tokens.


def cache_tokens(configs: Sequence[ModelConfig], settings: Settings, dtype: str, memory: int, on_gpu: bool) -> int:
    """The cache's size for a model and its draft model. Raises if they do not fit in `memory` bytes."""
    context, precision = configs[0].context, settings.quantize or dtype
    parameters = sum(map(parameter_count, configs))
    weight_bytes = parameters * _BYTES[precision]
    # The first rank has the most heads.
    widths = (c.layers * 2 * len(heads_of(c, settings.tp, 0).kv) * settings.tp * c.head_size for c in configs)
    token_bytes = sum(widths) * _BYTES[dtype]
    fitting = int((memory - weight_bytes) / token_bytes)
    smallest = min(context, _SMALLEST_DEFAULT_CACHE)
    if fitting < 1:
        raise MtnlgError(
            f"The model does not fit: its weights take {_gib(weight_bytes)} in {precision}, and {_gib(memory)} of "
            f"{'GPU ' * on_gpu}memory is available. {_how_to_fit(parameters, memory, on_gpu)}"
        )
    if (least := settings.cache_tokens or smallest) > fitting:
        raise MtnlgError(
            f"A cache of {least:,} tokens takes {_gib(least * token_bytes)}, and the weights leave room for "
            f"{fitting:,}. Use a smaller --cache-tokens."
        )
    wanted = settings.max_sequences * context
    if not on_gpu:
        wanted = min(wanted, max(context, int(_USUAL_HOST_CACHE_BYTES / token_bytes)))
    return settings.cache_tokens or max(min(wanted, fitting // 2), smallest)


def _how_to_fit(parameters: int, memory: int, on_gpu: bool) -> str:
    flags = {"bf16": "--dtype"} if on_gpu else {"bf16": "--dtype", "int8": "--quantize", "int4": "--quantize"}
    for precision, flag in flags.items():
        if (size := parameters * _BYTES[precision]) < memory:
            return f"With {flag} {precision} they take {_gib(size)}."
    return "Use more GPUs with a larger --tp." if on_gpu else "Use a smaller model, or a machine with more memory."


def _gib(size: float) -> str:
    return f"{size / 2**30:,.1f} GiB"
