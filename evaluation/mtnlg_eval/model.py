"""Our engine as lm-evaluation-harness's `mtnlg` model. Importing this module registers it."""

from __future__ import annotations

import logging
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import lm_eval.models  # noqa: F401  The harness lists its own models only while its registry is empty.
from lm_eval.api.instance import Instance
from lm_eval.api.model import LM
from lm_eval.api.registry import register_model
from lm_eval.utils import get_rolling_token_windows, make_disjoint_window

from mtnlg.errors import MtnlgError
from mtnlg.text import pieces
from mtnlg.utils.progress import ProgressDisplay
from mtnlg_eval.engines import open_engine
from mtnlg_serve.engine.messages import MAX_CHOICES

Tokens = list[int]

_REQUESTS_AT_ONCE = 512
_TEXTS_IN_A_CALL, _CHARACTERS_IN_A_CALL = 256, 1 << 19
_QUESTIONS_IN_A_CALL = 128
_GENERATED_TOKENS = 256  # The harness's default.
_log = logging.getLogger(__name__)


class Score(NamedTuple):
    logprob: float
    greedy: bool
    tokens: int  # How many were scored.
    truncated: int  # How many were cut from the start of the context.


@register_model("mtnlg")
class MtnlgLM(LM):
    def __init__(
        self,
        pretrained: str,
        batch_size: object = None,
        max_batch_size: object = None,
        device: object = None,
        **settings: Any,
    ) -> None:
        """`settings` are `LLM`'s. The harness always passes the three before them, which the engine decides itself."""
        super().__init__()
        self.engine = open_engine(str(pretrained), **settings)
        self.max_length = self.engine.context
        self._start = self.engine.run_task("tokenize", [{"texts": []}])[0]["start_id"]

    def loglikelihood(self, requests: list[Instance], disable_tqdm: bool = False) -> list[tuple[float, bool]]:
        def score(pairs: list[Any]) -> list[tuple[float, bool]]:
            scores = self.score_pairs(pairs)
            if cut := sum(each.truncated > 0 for each in scores):
                _log.warning("%d contexts lost their start to fit %d tokens.", cut, self.max_length)
            return [(each.logprob, each.greedy) for each in scores]

        return self._answer("loglikelihood", requests, score, _REQUESTS_AT_ONCE, disable_tqdm)

    def loglikelihood_rolling(self, requests: list[Instance], disable_tqdm: bool = False) -> list[float]:
        def score(texts: list[Any]) -> list[float]:
            return [each.logprob for each in self.score_documents([text for (text,) in texts])]

        return self._answer("loglikelihood_rolling", requests, score, 8, disable_tqdm)

    def generate_until(self, requests: list[Instance], disable_tqdm: bool = False) -> list[str]:
        return self._answer("generate_until", requests, self.complete, 64, disable_tqdm)

    def encode(self, texts: list[str], add_special: bool = True) -> list[Tokens]:
        def call(batches: Iterable[list[str]], special: bool = False) -> list[Tokens]:
            replies = self.engine.run_task("tokenize", [{"texts": some, "add_special": special} for some in batches])
            return [tokens for reply in replies for tokens in reply["token_ids"]]

        def encode_long(text: str) -> Tokens:
            """A server limits the size of a call."""

            def encode(part: str, special: bool = False) -> Tokens:
                return call([[part]], special)[0]

            opening, closing = pieces.special_ids(encode) if add_special else ([], [])
            cut = list(pieces.pieces(encode, text, size=_CHARACTERS_IN_A_CALL // 2))
            rows = call([text[piece.start : piece.end]] for piece in cut)
            return [*opening, *(x for piece, row in zip(cut, rows, strict=True) for x in row[piece.skip :]), *closing]

        short = (text for text in texts if len(text) <= _CHARACTERS_IN_A_CALL)
        found = iter(call(pieces.batches(short, _CHARACTERS_IN_A_CALL, _TEXTS_IN_A_CALL), add_special))
        return [next(found) if len(text) <= _CHARACTERS_IN_A_CALL else encode_long(text) for text in texts]

    def score_pairs(self, pairs: Sequence[Sequence[str]]) -> list[Score]:
        """Each (context, answer). White space that ends a context moves to its answer.

        The answer's tokens are those that follow the context's in the joined text. Where one token would straddle
        both, the answer is encoded alone, so that all of it is scored and none of the context.
        """
        split = [(context.rstrip(), context[len(context.rstrip()) :] + answer) for context, answer in pairs]
        texts = list(dict.fromkeys(text for context, answer in split for text in (context, context + answer)))
        encoded = dict(zip(texts, self.encode(texts), strict=True))
        tokens = []
        for context, answer in split:
            known, joined = encoded[context], encoded[context + answer]
            straddles = joined[: len(known)] != known
            ending = self.encode([answer], add_special=False)[0] if straddles else joined[len(known) :]
            tokens.append((known or [self._start_id], ending))
        return self.score_tokens(tokens)

    def score_documents(self, texts: list[str]) -> list[Score]:
        """Every token of each text, in the harness's windows, which do not overlap."""
        documents = [
            list(map(make_disjoint_window, get_rolling_token_windows(tokens, self._start_id, self.max_length, 1)))
            for tokens in self.encode(texts)
        ]
        scores = iter(self.score_tokens([window for windows in documents for window in windows]))
        return [_total([next(scores) for _ in windows]) for windows in documents]

    def score_tokens(self, pairs: Sequence[tuple[Tokens, Tokens]]) -> list[Score]:
        """Answers that share a context go to the engine together, which computes it once."""
        window = self.max_length
        by_context: dict[tuple[int, ...], list[tuple[int, Tokens, int]]] = defaultdict(list)
        for index, (context, answer) in enumerate(pairs):
            for start in range(0, len(answer), window):  # More than once only for an answer longer than the window.
                before, part = context + answer[:start], answer[start : start + window]
                cut = max(0, len(before) + len(part) - 1 - window)
                by_context[tuple(before[cut:])].append((index, part, min(cut, len(context))))
        # Sorted, so that contexts with a common prefix hit the prefix cache.
        groups = [(key, some) for key, parts in sorted(by_context.items()) for some in _batched(parts, MAX_CHOICES)]
        questions = [{"context": list(key), "choices": [part for _, part, _ in parts]} for key, parts in groups]
        calls = [{"questions": some} for some in _batched(questions, _QUESTIONS_IN_A_CALL)]
        replies = self.engine.run_task("likelihoods", calls)
        logprobs, greedy = (
            [x for reply in replies for own in reply[key] for x in own] for key in ("logprobs", "greedy")
        )
        found: list[list[Score]] = [[] for _ in pairs]
        for at, (index, part, cut) in enumerate(each for _, parts in groups for each in parts):
            found[index].append(Score(logprobs[at], greedy[at], len(part), cut))
        return list(map(_total, found))

    def complete(self, requests: Sequence[tuple[str, dict[str, Any]]]) -> list[str]:
        """Each (prompt, the harness's generation options). A long prompt loses its start."""
        by_options = defaultdict(list)
        for index, (_, options) in enumerate(requests):
            by_options[repr(options)].append(index)
        texts = [""] * len(requests)
        for indices in by_options.values():
            sampling = _sampling(requests[indices[0]][1])
            if (room := self.max_length - sampling["max_tokens"]) < 1:
                raise MtnlgError(
                    f"{sampling['max_tokens']} new tokens leave no room for a prompt in a context of "
                    f"{self.max_length}. Lower max_gen_toks, or use a model with a longer context."
                )
            prompts = self.encode([requests[index][0] for index in indices])
            if cut := sum(len(prompt) > room for prompt in prompts):
                _log.warning("%d prompts lost their start to fit %d tokens.", cut, room)
            replies = self.engine.generate([prompt[-room:] for prompt in prompts], **sampling)
            for index, reply in zip(indices, replies, strict=True):
                texts[index] = reply
        return texts

    def close(self) -> None:
        self.engine.close()

    @property
    def _start_id(self) -> int:
        if self._start is None:
            raise MtnlgError("The tokenizer has no token to begin a text with. Set bos_token in tokenizer_config.json.")
        return self._start

    def _answer(
        self, kind: str, requests: list[Instance], answer: Callable[[list[Any]], list[Any]], size: int, quiet: bool
    ) -> list[Any]:
        results = []
        with ProgressDisplay() as progress:
            bar = progress.add_task(f"Running {kind} requests", total=len(requests), visible=not quiet)
            for arguments in _batched([request.args for request in requests], size):
                for asked, result in zip(arguments, answer(arguments), strict=True):
                    self.cache_hook.add_partial(kind, asked, result)
                    results.append(result)
                if not quiet:
                    progress.advance(bar, len(arguments))
        return results


def _batched(items: list[Any], size: int) -> list[list[Any]]:
    return [items[start : start + size] for start in range(0, len(items), size)]


def _total(scores: list[Score]) -> Score:
    return Score(
        sum((score.logprob for score in scores), 0.0),
        all(score.greedy for score in scores),
        sum(score.tokens for score in scores),
        max((score.truncated for score in scores), default=0),
    )


def _sampling(given: dict[str, Any]) -> dict[str, Any]:
    options = dict(given)
    limits = [options.pop(key) for key in ("max_gen_toks", "max_new_tokens", "max_tokens") if key in options]
    samples = options.pop("do_sample", options.get("temperature", 0) > 0)
    temperature, until = options.pop("temperature", 1.0), options.pop("until", None) or []
    if unknown := set(options) - {"top_k", "top_p", "min_p", "repetition_penalty", "seed"}:
        raise MtnlgError(f"The mtnlg model has no generation option {', '.join(sorted(unknown))}. Leave it out.")
    # Every option is given, so that none comes from the model's generation config.
    neutral = {"top_k": 0, "top_p": 1.0, "min_p": 0.0, "repetition_penalty": 1.0, "logit_bias": {}}
    return (
        neutral
        | {"presence_penalty": 0.0, "frequency_penalty": 0.0}
        | options
        | {
            "max_tokens": limits[0] if limits else _GENERATED_TOKENS,
            "temperature": float(temperature) if samples else 0.0,
            "stop": [stop for stop in ([until] if isinstance(until, str) else until) if stop],
        }
    )
