"""The sampling options that a model's generation_config.json gives to requests that leave them out."""

from __future__ import annotations

import json
from typing import Any

from pydantic import BaseModel, PositiveInt, ValidationError

from mtnlg.config import ModelConfig
from mtnlg.errors import MtnlgError
from mtnlg.huggingface.generation import GENERATION_CONFIG, TRANSFORMERS_DEFAULTS
from mtnlg.utils.validation import describe
from mtnlg_serve.engine.messages import SamplingParams

# Settings that change transformers' replies, and that the engine lacks. 1 switches off the first, and 0 the others.
_UNSUPPORTED_FACTORS = ("num_beams", "typical_p", "encoder_repetition_penalty", "guidance_scale")
_UNSUPPORTED = """
    min_length min_new_tokens no_repeat_ngram_size epsilon_cutoff eta_cutoff top_h penalty_alpha sequence_bias
    begin_suppress_tokens forced_bos_token_id forced_eos_token_id exponential_decay_length_penalty token_healing
    watermarking_config force_words_ids dola_layers
"""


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
    bad_words_ids: list[list[int]] = []


class SamplingDefaults:
    def __init__(self, config: ModelConfig) -> None:
        given = {key: value for key, value in json.loads(config.generation or "{}").items() if value is not None}
        try:
            self._settings = settings = _Settings.model_validate(given)
            options = settings.model_dump(include=set(SamplingParams.model_fields), exclude_none=True)
            options |= {"temperature": 0.0} if settings.do_sample is False else {}
            options |= {"stop": settings.stop_strings} if settings.stop_strings else {}
            banned = settings.suppress_tokens + [ids[0] for ids in settings.bad_words_ids if len(ids) == 1]
            options |= {"logit_bias": {x: -100.0 for x in banned if x in range(config.vocab)}} if banned else {}
            checked = SamplingParams.model_validate(options)
        except ValidationError as error:
            raise MtnlgError(f"The model's {GENERATION_CONFIG}: {describe(error)}. Correct it there.") from None
        self._options: dict[str, Any] = {name: getattr(checked, name) for name in options}
        unused = [key for key in _UNSUPPORTED_FACTORS if given.get(key, 1) != 1]
        unused += [key for key in _UNSUPPORTED.split() if given.get(key)]
        unused += ["bad_words_ids of several tokens"] * any(len(ids) > 1 for ids in settings.bad_words_ids)
        warning = f"The model's {GENERATION_CONFIG} sets {', '.join(unused)}, which mtnlg does not apply."
        self.warning = warning if unused else None

    def fill(self, sampling: SamplingParams, constrained: bool) -> SamplingParams:
        """A `constrained` reply ends where its grammar does, and not at the model's stop strings."""
        given = sampling.model_fields_set | ({"stop"} if constrained else set())
        return sampling.model_copy(update={name: x for name, x in self._options.items() if name not in given})

    def max_tokens(self, prompt_tokens: int) -> int | None:
        settings = self._settings
        total = 0 if settings.max_length == TRANSFORMERS_DEFAULTS["max_length"] else settings.max_length or 0
        return settings.max_new_tokens or max(total - prompt_tokens, 0) or None
