"""Compares a loaded back end with the model definition in fp32, on the hardware at hand.

Each stage is given the reference's hidden states, so a failure names the stage at fault.
"""

from __future__ import annotations

import math
import random
from collections.abc import Iterator
from typing import Any

import torch

from mtnlg.attention import CausalBatch
from mtnlg.errors import MtnlgError
from mtnlg.group import TensorGroup
from mtnlg.layout import stage_of
from mtnlg.pieces.manifest import is_quantized
from mtnlg.source import ModelSource
from mtnlg_serve.backends.base import PAGE_SIZE, Backend, BackendOptions, Cut, Draw, Logits, RankLink, Span, Step
from mtnlg_serve.backends.choice import Choice
from mtnlg_serve.backends.groups import join_all_ranks
from mtnlg_serve.backends.reference.logits import TorchLogits
from mtnlg_serve.backends.streaming import Rounding, StreamedModel

# The cpu back end rounds weights and activations in its own way, so its reference is the unrounded model.
_TOLERANCES = {"fp32": 0.001, "fp16": 0.03, "bf16": 0.15, "int8": 0.1, "int4": 0.6}
_GPU_LENGTH, _CPU_LENGTH = 160, 40  # Of each text. Two of the first make a step too large for a CUDA graph.
_SCORED = 12  # The last tokens of each text, whose logits are compared.
_DECODED = 3  # The last of those, which go one a step.
_TEXTS = (
    "The river rises in the hills to the north, and runs for two hundred miles before it reaches the sea. In spring, "
    "when the snow melts, it often floods the fields on both banks, and farmers move their cattle to higher ground.",
    "To make bread, mix the flour with water, salt and yeast, and knead the dough for ten minutes. Leave it in a warm "
    "place until it has doubled in size. Then shape it, let it rise again, and bake it in a very hot oven.",
)


def check_backend(
    choice: Choice, backend: Backend, source: ModelSource, options: BackendOptions, link: RankLink, asked: bool
) -> dict[str, Any] | None:
    """Raises if the back end is wrong. It is checked if `asked`, or if it runs pieces that have not passed before.

    Every rank must call this, before anything is in the cache. The report is for `engine.self_check`.
    """
    if not asked and not _is_due(choice, backend.group, source, link):
        return None
    own_rounding = choice.name == "cpu" and options.quantize
    tolerance = _TOLERANCES[own_rounding or options.dtype]
    device = torch.device("cuda", link.local_rank) if choice.on_gpu else torch.device("cpu")
    reference = StreamedModel(source.weights(), backend.group, _rounding(choice), device)
    trial = _Trial(source, options, _GPU_LENGTH if choice.on_gpu else _CPU_LENGTH)
    given = expected = trial.tokens
    for index in range(link.stage + 1):
        stage = stage_of(source.config, link.stages, index)
        given, expected = expected, reference.run(stage, expected, trial.batch, torch.tensor(trial.scored))

    error, faults = 0.0, []
    for step, places in trial.steps():
        hidden = None if stage.first else given[places]
        if not stage.last:
            error = max(error, _hidden_error(backend.hidden_states(step, hidden), expected[places], backend.group))
            continue
        logits = backend.forward(step, hidden)
        if step.rows:
            wanted = expected[[trial.scored.index(places[row]) for row in step.rows]]
            error = max(error, _logit_error(logits.values, wanted, backend.group))
            faults.append(not _samples_alike(logits, backend.ids))
    where = f" in stage {link.stage} (layers {stage.blocks[0]} to {stage.blocks[-1]})" if link.stages > 1 else ""
    if error > tolerance:
        found = f"an error of {error:.2g}, where {tolerance:g} is allowed" if error < math.inf else "NaN or infinity"
        raise MtnlgError(
            f"The {choice.name} back end fails its self-check{where}: it gives {found}. {_fix(choice, options)}"
        )
    if backend.group.all_gather(torch.tensor([float(any(faults))])).any():
        raise MtnlgError(f"The {choice.name} back end fails its self-check: it samples wrongly. Use --backend torch.")
    if choice.name == "tensorrt":
        from mtnlg_serve.backends.piecewise import record_check

        record_check(source, link)
    if not asked:
        return None

    mine = torch.zeros(2 + len(trial.scored), dtype=torch.float64)
    mine[0] = error
    if stage.last:
        mine[1:] = _summarize(expected, trial.tokens[[place + 1 for place in trial.scored[:-1]] + [0]], backend)
    ranks = join_all_ranks(link).all_gather(mine) if link.stages > 1 else mine[None]
    spread, *logprobs = ranks[-1, 1:].tolist()
    return {
        "error": ranks[:, 0].max().item(),
        "tolerance": tolerance,
        "rounded": bool(options.quantize and not own_rounding),
        "texts": trial.tokens.view(-1, trial.length).tolist(),
        "spread": spread,
        # Of each text's last tokens. The logits of its very last predict nothing.
        "logprobs": torch.tensor(logprobs).view(len(trial.pages), -1)[:, :-1].tolist(),
    }


def _is_due(choice: Choice, group: TensorGroup, source: ModelSource, link: RankLink) -> bool:
    if choice.name != "tensorrt":
        return choice.runs_pieces  # onnxruntime builds its sessions anew at each start.

    from mtnlg_serve.backends.piecewise import engines_checked

    return not group.all_gather(torch.tensor([float(engines_checked(source, link))])).all()


def _rounding(choice: Choice) -> Rounding:
    return lambda name: choice.quantize if choice.name != "cpu" and is_quantized(name) else None


def _fix(choice: Choice, options: BackendOptions) -> str:
    fixes = ["convert the model again with mtnlg-convert --to tensorrt"] if choice.runs_pieces else []
    if options.quantize and choice.name == "cpu":
        fixes.append("drop --quantize")
    elif options.dtype != "fp32":
        fixes.append(f"try --dtype {'bf16' if options.dtype == 'fp16' else 'fp32'}")
    if choice.name != "torch":
        fixes.append("use --backend torch")
    return f"To serve it, {', or '.join(fixes)}." if fixes else "Check the weights, torch's build and the hardware."


class _Trial:
    """Two texts of one length, end to end, and the steps that feed them to a back end."""

    def __init__(self, source: ModelSource, options: BackendOptions, length: int) -> None:
        config, tokenizer, count = source.config, source.tokenizer(), min(len(_TEXTS), options.pages)
        self.length = length = min(length, config.context, options.pages // count * PAGE_SIZE)
        generator, tokens = random.Random(0), []
        for text in _TEXTS[:count]:
            ids = tokenizer.encode(f"{text} " * 4) if tokenizer else []
            ids += generator.choices(range(config.vocab), k=length)
            tokens += [token % config.vocab for token in ids[:length]]
        self.tokens, self.batch, self._step_tokens = (
            torch.tensor(tokens),
            CausalBatch(count, length),
            options.step_tokens,
        )
        self.scored = [place for place in range(len(tokens)) if place % length >= length - _SCORED]
        # Interleaved and descending, so that a back end that ignores the table is found out.
        self.pages = [list(range(text, count * -(-length // PAGE_SIZE), count))[::-1] for text in range(count)]

    def steps(self) -> Iterator[tuple[Step, list[int]]]:
        """Each with its tokens' places. The texts go at different paces, so that chunks and single tokens mix."""
        done = [0] * len(self.pages)
        for left in ((_DECODED, _SCORED // 2), *((count, count) for count in reversed(range(_DECODED)))):
            goals = [self.length - count for count in left]
            while any(start < goal for start, goal in zip(done, goals, strict=False)):
                spans: list[Span] = []
                places: list[int] = []
                for text, pages in enumerate(self.pages):
                    if (length := min(goals[text] - done[text], self._step_tokens - len(places))) > 0:
                        spans.append(Span(done[text], length, pages))
                        places += (text * self.length + done[text] + offset for offset in range(length))
                        done[text] += length
                rows = [row for row, place in enumerate(places) if place in self.scored]
                yield Step(self.tokens[places].tolist(), spans, rows), places


def _root_mean(squares: torch.Tensor) -> float:
    return squares.mean().sqrt().nan_to_num(math.inf, math.inf).item()


def _hidden_error(found: torch.Tensor, expected: torch.Tensor, group: TensorGroup) -> float:
    """Each token's distance from the reference as a share of its length, on the worst rank."""
    squares = (found.cpu().double() - expected).square().sum(1) / expected.double().square().sum(1).clamp(min=1e-30)
    return group.all_gather(torch.tensor([_root_mean(squares)])).max().item()


def _variances(rows: torch.Tensor, group: TensorGroup) -> torch.Tensor:
    """Of whole rows, from each rank's slice."""
    rows = rows.double()
    sums = torch.stack([torch.ones_like(rows).sum(1), rows.sum(1), rows.square().sum(1)])
    count, total, squares = group.all_gather(sums).sum(0)
    return (squares / count - (total / count).square()).clamp(min=0)


def _logit_error(found: torch.Tensor, expected: torch.Tensor, group: TensorGroup) -> float:
    """The spread of each row's errors as a share of that of its logits. A shift of a whole row changes nothing."""
    return _root_mean(_variances(found.cpu() - expected, group) / _variances(expected, group).clamp(min=1e-30))


def _samples_alike(logits: Logits, ids: range) -> bool:
    """Whether the back end's own reductions agree with torch's, on the same logits."""
    plain = TorchLogits(logits.values.cpu().clone(), ids)
    rows, middle = range(len(plain.values)), plain.values.median(dim=1).values.tolist()
    draws = [Draw(row, heat, 0x9E3779B97F4A7C15 + row, middle[row]) for row in rows for heat in (0.0, 1.5)]
    cuts = [Cut(row, 0.8, middle[row]) for row in rows]
    # Scores, not tokens: rounding may tip a near tie.
    ours, theirs = (
        torch.tensor([*(best.score for best in x.best(draws)), *(n for mass in x.mass(cuts) for n in mass)])
        for x in (logits, plain)
    )
    return torch.allclose(ours, theirs, rtol=1e-3, atol=1e-3)


def _summarize(logits: torch.Tensor, targets: torch.Tensor, backend: Backend) -> torch.Tensor:
    """The rows' usual spread, then each target's logprob."""
    ids, logits = backend.ids, logits.double()
    owned = (targets >= ids.start) & (targets < ids.stop)
    picked = logits.gather(1, (targets - ids.start).clamp(0, len(ids) - 1)[:, None])[:, 0] * owned
    picks, normalizers = backend.group.all_gather(torch.stack([picked, logits.logsumexp(1)])).unbind(1)
    spread = _variances(logits, backend.group).mean(0, keepdim=True).sqrt()
    return torch.cat([spread, picks.sum(0) - normalizers.logsumexp(0)])
