"""Compares a loaded back end with the model definition in fp32, on the hardware at hand.

Each stage is given the reference's hidden states, so a failure names the stage at fault.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any, cast

import torch

from mtnlg.errors import MtnlgError
from mtnlg.loader import ModelSource
from mtnlg.parallel.groups import TensorGroup
from mtnlg.parallel.layout import Stage, stage_of
from mtnlg.parity.cases import (
    CPU_LENGTH,
    GPU_LENGTH,
    SCORED,
    TEXTS,
    TOLERANCES,
    ParityCase,
    describe_error,
    logit_error,
    state_error,
    variances,
)
from mtnlg.parity.reference_model import ReferenceModel
from mtnlg_serve.backends.base import (
    KV_BLOCK_SIZE,
    Backend,
    BackendOptions,
    EncoderBackend,
    EncoderForwardBatch,
    ForwardBatch,
    Logits,
    MassQuery,
    RankInfo,
    SampleQuery,
    ScheduledSeq,
)
from mtnlg_serve.backends.groups import join_all_ranks
from mtnlg_serve.backends.onnx import engines_checked, record_check
from mtnlg_serve.backends.reference.logits import TorchLogits
from mtnlg_serve.backends.registry import BackendChoice

_DECODED = 3  # The last tokens of each text, which go one a step.
_POOLINGS = ("cls", "max", "mean")


def check_backend(
    choice: BackendChoice,
    backend: Backend | EncoderBackend,
    source: ModelSource,
    options: BackendOptions,
    link: RankInfo,
    asked: bool,
) -> dict[str, Any] | None:
    """Raises if the back end is wrong. It is checked if `asked`, or if it runs pieces that have not passed before.

    Every rank must call this, before anything is in the cache. The report is for `engine.self_check`.
    """
    if not asked and not _is_due(choice, backend.group, source, link):
        return None
    own_rounding = choice.name == "cpu" and options.quantize
    tolerance = TOLERANCES[own_rounding or options.dtype]
    device = torch.device("cuda", link.local_rank) if choice.on_gpu else torch.device("cpu")
    reference = ReferenceModel(
        source.weights(), backend.group, None if choice.name == "cpu" else choice.quantize, device
    )
    exam = (_EncoderExam if source.config.is_encoder else _DecoderExam)(backend, source, options, choice.on_gpu)
    given = expected = exam.trial.tokens
    for index in range(link.stage + 1):
        stage = stage_of(source.config, link.stages, index)
        given, expected = expected, reference.run(stage, expected, exam.trial.batch(), torch.tensor(exam.trial.scored))

    errors = list(exam.errors(stage, given, expected))
    where = f" in stage {link.stage} (layers {stage.layers[0]} to {stage.layers[-1]})" if link.stages > 1 else ""
    if max(errors) > tolerance:
        found = describe_error(max(errors), tolerance)
        raise MtnlgError(
            f"The {choice.name} back end fails its self-check{where}: it gives {found}. {_fix(choice, options)}"
        )
    if backend.group.all_gather(torch.tensor([float(exam.samples_wrongly)])).any():
        raise MtnlgError(f"The {choice.name} back end fails its self-check: it samples wrongly. Use --backend torch.")
    if choice.name == "tensorrt":
        record_check(source, link)
    if not asked:
        return None

    mine = torch.zeros(1 + exam.summary_size, dtype=torch.float64)
    mine[0] = max(errors)
    if stage.last:
        mine[1:] = exam.summary(expected)
    ranks = join_all_ranks(link).all_gather(mine) if link.stages > 1 else mine[None]
    return {
        "error": ranks[:, 0].max().item(),
        "tolerance": tolerance,
        "rounded": bool(options.quantize and not own_rounding),
        "texts": [text.tolist() for text in exam.trial.tokens.split(exam.trial.lengths)],
        **exam.report(ranks[-1, 1:]),
    }


def _is_due(choice: BackendChoice, group: TensorGroup, source: ModelSource, link: RankInfo) -> bool:
    if choice.name != "tensorrt":
        return choice.runs_pieces  # onnxruntime builds its sessions anew at each start.
    return not group.all_gather(torch.tensor([float(engines_checked(source, link))])).all()


def _fix(choice: BackendChoice, options: BackendOptions) -> str:
    fixes = ["convert the model again with mtnlg-convert --to tensorrt"] if choice.runs_pieces else []
    if options.quantize and choice.name == "cpu":
        fixes.append("drop --quantize")
    elif options.dtype != "fp32":
        fixes.append(f"try --dtype {'bf16' if options.dtype == 'fp16' else 'fp32'}")
    if choice.name != "torch":
        fixes.append("use --backend torch")
    return f"To serve it, {', or '.join(fixes)}." if fixes else "Check the weights, torch's build and the hardware."


class _DecoderExam:
    """Feeds the trial's texts in steps. Its summary is the logits' usual spread, then each next token's logprob."""

    def __init__(
        self, backend: Backend | EncoderBackend, source: ModelSource, options: BackendOptions, on_gpu: bool
    ) -> None:
        self._backend, self._step_tokens, count = (
            cast(Backend, backend),
            options.step_tokens,
            min(len(TEXTS), options.num_blocks),
        )
        length = min(GPU_LENGTH if on_gpu else CPU_LENGTH, options.num_blocks // count * KV_BLOCK_SIZE)
        self.trial = ParityCase(source.config, source.tokenizer(), length, count)
        self._length, self.summary_size, self.samples_wrongly = self.trial.lengths[0], 1 + len(self.trial.scored), False
        # Interleaved and descending, so that a back end that ignores the table is found out.
        blocks = count * -(-self._length // KV_BLOCK_SIZE)
        self._block_tables = [list(range(text, blocks, count))[::-1] for text in range(count)]

    def errors(self, stage: Stage, given: torch.Tensor, expected: torch.Tensor) -> Iterator[float]:
        backend = self._backend
        for step, places in self._steps():
            hidden = None if stage.first else given[places]
            if not stage.last:
                yield state_error(backend.hidden_states(step, hidden), expected[places], backend.group)
                continue
            logits = backend.forward(step, hidden)
            if step.logits_indices:
                wanted = expected[[self.trial.scored.index(places[row]) for row in step.logits_indices]]
                yield logit_error(logits.values, wanted, backend.group)
                self.samples_wrongly |= not _samples_alike(logits, backend.ids)

    def _steps(self) -> Iterator[tuple[ForwardBatch, list[int]]]:
        """Each with its tokens' places. The texts go at different paces, so that chunks and single tokens mix."""
        done = [0] * len(self._block_tables)
        for left in ((_DECODED, SCORED // 2), *((count, count) for count in reversed(range(_DECODED)))):
            goals = [self._length - count for count in left]
            while any(start < goal for start, goal in zip(done, goals, strict=False)):
                seqs: list[ScheduledSeq] = []
                places: list[int] = []
                for text, blocks in enumerate(self._block_tables):
                    if (length := min(goals[text] - done[text], self._step_tokens - len(places))) > 0:
                        seqs.append(ScheduledSeq(done[text], length, blocks))
                        places += (text * self._length + done[text] + offset for offset in range(length))
                        done[text] += length
                rows = [row for row, place in enumerate(places) if place in self.trial.scored]
                yield ForwardBatch(self.trial.tokens[places].tolist(), seqs, rows), places

    def summary(self, logits: torch.Tensor) -> torch.Tensor:
        ids, group, logits = self._backend.ids, self._backend.group, logits.double()
        targets = self.trial.tokens[[place + 1 for place in self.trial.scored[:-1]] + [0]]
        owned = (targets >= ids.start) & (targets < ids.stop)
        picked = logits.gather(1, (targets - ids.start).clamp(0, len(ids) - 1)[:, None])[:, 0] * owned
        picks, normalizers = group.all_gather(torch.stack([picked, logits.logsumexp(1)])).unbind(1)
        spread = variances(logits, group).mean(0, keepdim=True).sqrt()
        return torch.cat([spread, picks.sum(0) - normalizers.logsumexp(0)])

    def report(self, summary: torch.Tensor) -> dict[str, Any]:
        # The logits of each text's very last token predict nothing.
        return {"spread": summary[0].item(), "logprobs": summary[1:].view(len(self._block_tables), -1)[:, :-1].tolist()}


class _EncoderExam:
    """Reads the trial's texts together, then each alone. Its summary is each one's final states, pooled."""

    samples_wrongly = False

    def __init__(
        self, backend: Backend | EncoderBackend, source: ModelSource, options: BackendOptions, on_gpu: bool
    ) -> None:
        self._backend, self._step_tokens = cast(EncoderBackend, backend), options.step_tokens
        length = min(GPU_LENGTH if on_gpu else CPU_LENGTH, options.step_tokens)
        self.trial = ParityCase(source.config, source.tokenizer(), length)
        self._texts = [text.tolist() for text in torch.arange(len(self.trial.tokens)).split(self.trial.lengths)]
        self.summary_size = len(self._texts) * len(_POOLINGS) * source.config.hidden

    def errors(self, stage: Stage, given: torch.Tensor, expected: torch.Tensor) -> Iterator[float]:
        trial, together = self.trial, list(self._texts)
        while sum(map(len, together)) > self._step_tokens:
            del together[0]
        for texts in (together, *([text] for text in self._texts)):
            places = [place for text in texts for place in text]
            rows = [row for row, place in enumerate(places) if texts is not together or row % 5 != 1]
            reading = EncoderForwardBatch(
                trial.tokens[places].tolist(), trial.segments[places].tolist(), [*map(len, texts)], rows
            )
            found = self._backend.read(reading, None if stage.first else given[places])
            wanted = [places[row] for row in rows] if stage.last else places
            yield state_error(found, expected[wanted], self._backend.group)

    def summary(self, states: torch.Tensor) -> torch.Tensor:
        return torch.cat(
            [torch.cat([text[0], text.amax(0), text.mean(0)]) for text in states.split(self.trial.lengths)]
        )

    def report(self, summary: torch.Tensor) -> dict[str, Any]:
        texts = summary.view(len(self._texts), len(_POOLINGS), -1).tolist()
        return {
            "boundaries": [int((text == 0).sum()) for text in self.trial.segments.split(self.trial.lengths)],
            "pooled": [dict(zip(_POOLINGS, text, strict=True)) for text in texts],
        }


def _samples_alike(logits: Logits, ids: range) -> bool:
    """Whether the back end's own reductions agree with torch's, on the same logits."""
    plain = TorchLogits(logits.values.cpu().clone(), ids)
    rows, middle = range(len(plain.values)), plain.values.median(dim=1).values.tolist()
    draws = [SampleQuery(row, heat, 0x9E3779B97F4A7C15 + row, middle[row]) for row in rows for heat in (0.0, 1.5)]
    cuts = [MassQuery(row, 0.8, middle[row]) for row in rows]
    # Scores, not tokens: rounding may tip a near tie.
    ours, theirs = (
        torch.tensor([*(best.score for best in x.best(draws)), *(n for mass in x.mass(cuts) for n in mass)])
        for x in (logits, plain)
    )
    return torch.allclose(ours, theirs, rtol=1e-3, atol=1e-3)
