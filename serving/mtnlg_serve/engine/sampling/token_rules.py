"""A request's `min_tokens`, and a generation config's banned, biased and forced tokens as transformers applies them."""

from __future__ import annotations

from array import array
from collections import defaultdict
from collections.abc import Iterable

from mtnlg_serve.engine.messages import TokenRules
from mtnlg_serve.engine.sampling.sharded_logits import ShardedLogits, beside
from mtnlg_serve.engine.sequence import Sequence

_BAN = -1e5  # No temperature undoes it. It is finite, so that rules which ban every token still leave one to sample.


def apply_rules(logits: ShardedLogits, sample_rows: Iterable[tuple[int, Sequence, int]]) -> None:
    """Change the logits in place, for each (row, sequence, number of draft tokens before it)."""
    changes = [
        (row, token - logits.ids.start, offset)
        for row, sequence, depth in sample_rows
        if sequence.request.rules or sequence.sampling.min_tokens
        for token, offset in _offsets(sequence, depth).items()
        if token in logits.ids
    ]
    if not changes:
        return
    values, (rows, columns, offsets) = logits.local(), zip(*changes, strict=True)
    values[beside(values, array("q", rows)), beside(values, array("q", columns))] += beside(values, array("f", offsets))


def _offsets(sequence: Sequence, depth: int) -> dict[int, float]:
    """What to add to the logits of the token after `depth` draft tokens."""
    rules = sequence.request.rules
    offsets = _offsets_by_rules(rules, sequence, sequence.tokens + sequence.draft_tokens[:depth]) if rules else {}
    if len(sequence.tokens) + depth - sequence.prompt_length < sequence.sampling.min_tokens:
        offsets.update(dict.fromkeys(sequence.request.stop_ids, _BAN))
    return offsets


def _offsets_by_rules(rules: TokenRules, sequence: Sequence, tokens: list[int]) -> dict[int, float]:
    length = len(tokens)

    def comes_next(ids: list[int]) -> bool:
        return len(ids) <= length and tokens[length - len(ids) + 1 :] == ids[:-1]

    offsets: dict[int, float] = defaultdict(float)
    for ids, bias in rules.sequence_bias:
        if comes_next(ids):
            offsets[ids[-1]] += bias
    banned = [ids[-1] for ids in rules.banned if comes_next(ids)]
    if length == sequence.prompt_length:
        banned += rules.banned_first
    if length < rules.min_length:
        banned += sequence.request.stop_ids.difference(sequence.sampling.stop_token_ids)
    if size := rules.no_repeat_ngram_size:
        prefix = tokens[length - size + 1 :]
        banned += [tokens[at] for at in range(size - 1, length) if tokens[at - size + 1 : at] == prefix]
    offsets.update(dict.fromkeys(banned, _BAN))
    if rules.forced_last is not None and length == sequence.max_length - 1:
        offsets[rules.forced_last] = -_BAN
    return offsets
