"""The sampling options that a model's generation_config.json gives to requests that leave them out."""

from __future__ import annotations

import json
from typing import Annotated, Any

from pydantic import BaseModel, Field, FiniteFloat, NonNegativeInt, PositiveInt, ValidationError

from mtnlg.config import ModelConfig
from mtnlg.errors import MtnlgError
from mtnlg.huggingface.generation import GENERATION_CONFIG, TRANSFORMERS_DEFAULTS
from mtnlg.utils.validation import describe
from mtnlg_serve.engine.messages import SamplingParams, TokenRules

# Settings that change transformers' replies, and that the engine lacks. 1 switches off the first, and 0 the others.
_UNSUPPORTED_FACTORS = ("num_beams", "typical_p", "encoder_repetition_penalty", "guidance_scale")
_UNSUPPORTED = """
    epsilon_cutoff eta_cutoff top_h penalty_alpha forced_bos_token_id exponential_decay_length_penalty token_healing
    watermarking_config force_words_ids dola_layers
"""
_NO_RULES = TokenRules()
_IMPLY_SAMPLING = {"temperature", "top_k", "top_p", "min_p"}
_Ids = Annotated[list[int], Field(min_length=1)]


class _Settings(BaseModel):
    do_sample: bool | None = None
    temperature: float | None = None
    top_k: int | None = None
    top_p: float | None = None
    min_p: float | None = None
    repetition_penalty: float | None = None
    presence_penalty: float | None = None  # These two are not transformers' own, but models set them for servers.
    frequency_penalty: float | None = None
    max_new_tokens: PositiveInt | None = None
    max_length: int | None = None
    stop_strings: str | list[str] | None = None
    suppress_tokens: list[int] = []
    begin_suppress_tokens: list[int] = []
    bad_words_ids: list[_Ids] = []
    sequence_bias: list[tuple[_Ids, FiniteFloat]] = []
    no_repeat_ngram_size: NonNegativeInt = 0
    min_length: int = 0
    min_new_tokens: int | None = None
    forced_eos_token_id: int | _Ids | None = None
    num_beams: int = 1

    @property
    def is_greedy(self) -> bool:
        """transformers 4 does not save `do_sample: false`. A file with only token ids says nothing, though."""
        if self.do_sample is not None:
            return not self.do_sample
        return bool(self.model_fields_set) and not self.model_fields_set & _IMPLY_SAMPLING


class SamplingDefaults:
    def __init__(self, config: ModelConfig) -> None:
        given = {key: value for key, value in json.loads(config.generation or "{}").items() if value is not None}
        try:
            self._settings = settings = _Settings.model_validate(given)
            options = settings.model_dump(include=set(SamplingParams.model_fields), exclude_none=True)
            options |= {"temperature": 0.0} if settings.is_greedy else {}
            if settings.do_sample:  # transformers 4 does not save this value either.
                options.setdefault("top_k", TRANSFORMERS_DEFAULTS["top_k"])
            options |= {"stop": settings.stop_strings} if settings.stop_strings else {}
            checked = SamplingParams.model_validate(options)
        except ValidationError as error:
            raise MtnlgError(f"The model's {GENERATION_CONFIG}: {describe(error)}. Correct it there.") from None
        self._options: dict[str, Any] = {name: getattr(checked, name) for name in options}
        bad_words = [ids for ids in settings.bad_words_ids if len(ids) > 1 or ids[0] not in config.eos_ids]
        self._banned = [[token] for token in settings.suppress_tokens] + bad_words
        unused = [key for key in _UNSUPPORTED_FACTORS if given.get(key, 1) != 1]
        unused += [key for key in _UNSUPPORTED.split() if given.get(key)]
        warning = f"The model's {GENERATION_CONFIG} sets {', '.join(unused)}, which mtnlg does not apply."
        self.warning = warning if unused else None

    def fill(self, sampling: SamplingParams, constrained: bool) -> SamplingParams:
        """A `constrained` reply ends where its grammar does, and not at the model's stop strings."""
        given = sampling.model_fields_set | ({"stop"} if constrained else set())
        return sampling.model_copy(update={name: x for name, x in self._options.items() if name not in given})

    def rules(self, prompt_tokens: int, sampling: SamplingParams, constrained: bool) -> TokenRules | None:
        """A `constrained` reply keeps only the banned words: its grammar says what repeats, and where it ends."""
        settings, rules = self._settings, TokenRules(banned=self._banned)
        if not constrained:
            last, fewest = settings.forced_eos_token_id, settings.min_new_tokens
            shortest = settings.min_length if fewest is None else prompt_tokens + fewest
            rules.min_length = (
                shortest if shortest > prompt_tokens and "min_tokens" not in sampling.model_fields_set else 0
            )
            rules.forced_last = min(last) if isinstance(last, list) else last
            rules.banned_first, rules.sequence_bias = settings.begin_suppress_tokens, settings.sequence_bias
            rules.no_repeat_ngram_size = settings.no_repeat_ngram_size
        return None if rules == _NO_RULES else rules

    def max_tokens(self, prompt_tokens: int) -> int | None:
        settings = self._settings
        total = 0 if settings.max_length == TRANSFORMERS_DEFAULTS["max_length"] else settings.max_length or 0
        return settings.max_new_tokens or max(total - prompt_tokens, 0) or None
