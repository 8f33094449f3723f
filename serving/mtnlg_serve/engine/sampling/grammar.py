"""Holds replies to grammars. Every rank follows the whole grammar, and masks its own slice of the logits."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import numpy as np
import torch
from llguidance import LLMatcher, LLTokenizer, TokenizerWrapper

from mtnlg.parallel.groups import TensorGroup
from mtnlg.text.tokenizer import Tokenizer
from mtnlg_serve.engine.messages import FinishReason
from mtnlg_serve.engine.sampling.grammar_sandbox import compile_grammar
from mtnlg_serve.engine.sampling.sampler import Pick
from mtnlg_serve.engine.sampling.sharded_logits import ShardedLogits, gather
from mtnlg_serve.engine.sequence import Sequence

_KEPT_GRAMMARS = 16
_VERDICTS: tuple[FinishReason | None, ...] = (None, "stop", "grammar")


class _Vocabulary:
    """What `TokenizerWrapper` takes. Tokens are spelt as in a reply's text, where special ones add nothing."""

    bos_token_id = None

    def __init__(self, tokenizer: Tokenizer, size: int) -> None:
        self._tokenizer = tokenizer
        self.tokens = [b"" if tokenizer.is_special(token) else tokenizer.token_bytes(token) for token in range(size)]
        self._bytes = {data[0]: token for token, data in enumerate(self.tokens) if len(data) == 1}
        # Requests differ in their end tokens, so the grammar gets one of its own, past the model's.
        self.eos_token_id, self.special_token_ids = size, [size]
        self.tokens.append(b"<end>")

    def __call__(self, data: bytes) -> list[int]:
        """Tokens for text that the grammar forces in the middle of a reply."""
        for lead in ("", "\x02"):  # Some tokenizers put a space before a text; the lead takes it.
            tokens, spelt = self._tokenizer.encode(lead + data.decode(errors="replace")), b""
            for place in reversed(range(len(tokens))):
                if not (tokens[place] < self.eos_token_id and self.tokens[tokens[place]]):
                    break
                if (spelt := self.tokens[tokens[place]] + spelt) == data:
                    return tokens[place:]
        return [self._bytes[byte] for byte in data if byte in self._bytes]


class Grammars:
    def __init__(self, tokenizer: Tokenizer, size: int, group: TensorGroup) -> None:
        self._size, self._group = size, group
        vocabulary = LLTokenizer(TokenizerWrapper(_Vocabulary(tokenizer, size)), slices=LLTokenizer.json_slices())
        self._compiled: Callable[[str], LLMatcher]
        self._compiled = functools.lru_cache(_KEPT_GRAMMARS)(lambda grammar: compile_grammar(vocabulary, grammar))

    @contextmanager
    def masking(self, logits: ShardedLogits, picks: list[Pick]) -> Iterator[None]:
        """Within it, the tokens that break a grammar have no chance. Logprobs, read later, are the model's own."""
        values, ids, kept = logits.local(), logits.ids, []
        for row, sequence, _ in picks:
            if sequence.request.grammar:
                barred = self._allowed(sequence, sequence.request.grammar)[ids.start : ids.stop] == 0
                if isinstance(values, torch.Tensor):
                    kept.append((row, values[row].clone()))
                    values[row].masked_fill_(torch.from_numpy(barred).to(values.device), -math.inf)
                else:
                    kept += [(row, values[row].copy())] if sequence.sampling.logprobs else []
                    np.putmask(values[row], barred, -math.inf)
        yield
        for row, before in kept:
            values[row] = before

    def follow(self, picks: list[Pick], tokens: list[int]) -> None:
        """Take in the sampled tokens, and set the `verdict` of each sequence that its grammar now ends."""
        sequences, verdicts = [], []
        for (_, sequence, _), token in zip(picks, tokens, strict=True):
            if matcher := sequence.matcher:
                if token >= 0 and token not in sequence.request.stop_ids:
                    matcher.consume_token(token)
                sequences.append(sequence)
                verdicts.append([2 if matcher.is_error() else int(matcher.is_stopped())])
        # Ranks that parted ways would hang, so none relies on the others' matchers running out of fuel with its own.
        for sequence, versions in zip(sequences, gather(self._group, verdicts) if verdicts else (), strict=True):
            sequence.verdict = _VERDICTS[int(max(versions)[0])]

    def _allowed(self, sequence: Sequence, grammar: str) -> np.ndarray:
        matcher = sequence.matcher = sequence.matcher or self._compiled(grammar).deep_copy()
        allowed = np.unpackbits(np.frombuffer(matcher.compute_bitmask(), np.uint8), bitorder="little")
        allowed[[token for token in sequence.request.stop_ids if token < self._size]] = allowed[self._size]
        return allowed
