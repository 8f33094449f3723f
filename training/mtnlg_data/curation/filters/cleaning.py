"""Unicode repair, language identification and MT-NLG's rules for short texts."""

from __future__ import annotations

import re

import pycld2
from datatrove.pipeline.formatters import FTFYFormatter
from ftfy import TextFixerConfig

from mtnlg.errors import MtnlgError, suggestion
from mtnlg_data.curation.config import Language

# ftfy changes no line that has only ASCII and the usual quotes and dashes, unless it holds an entity.
_SUSPECT = re.compile("[^\t\n\r -%'-~\u2018\u2019\u201c\u201d\u2013\u2014\u2026\u2022]")
_SAMPLES, _SAMPLE_CHARACTERS = 4, 256
_SHORT_FOREIGN, _SHORT_NOTICE = 512, 256


class Repair(FTFYFormatter):
    """datatrove's repair, which is slow, for only the lines that might need it."""

    config: TextFixerConfig

    def __init__(self) -> None:
        super().__init__()
        self._plain = self.config._replace(explain=False)
        self._markup = self._plain._replace(unescape_html=False)

    def format(self, text: str) -> str:
        pieces, done, first_tag = [], 0, text.find("<")
        while suspect := _SUSPECT.search(text, done):
            start = text.rfind("\n", 0, suspect.start()) + 1
            end = text.find("\n", start) + 1 or len(text)
            # From the first tag on, ftfy takes entities to be meant.
            self.config = self._markup if 0 <= first_tag < end else self._plain
            pieces += [text[done:start], super().format(text[start:end])]
            done = end
        return "".join([*pieces, text[done:]])


def languages(text: str) -> dict[str, float]:
    """The shares of the main languages, the largest first, from samples across the text."""
    if len(text) > _SAMPLES * _SAMPLE_CHARACTERS:
        starts = (len(text) * place // _SAMPLES for place in range(_SAMPLES))
        text = " ".join(text[start : start + _SAMPLE_CHARACTERS] for start in starts)
    try:
        found = pycld2.detect(text, isPlainText=True, bestEffort=True)
    except (pycld2.error, ValueError):  # It refuses control characters and noncharacters.
        found = pycld2.detect("".join(c if c.isprintable() else " " for c in text), isPlainText=True, bestEffort=True)
    return {code: percent / 100 for _, code, percent, _ in found[2] if code != "un"}


def language_objection(text: str, settings: Language) -> str | None:
    shares = languages(text)
    kept = sum(share for code, share in shares.items() if {code, code.partition("-")[0]} & set(settings.keep))
    if kept >= settings.min_share:
        return None
    return ", ".join(f"{share:.0%} {code}" for code, share in shares.items()) or "no language was recognized"


def cleanup_objection(text: str) -> str | None:
    if len(text) < _SHORT_NOTICE and "javascript" in text.lower():
        return f"under {_SHORT_NOTICE} characters, and mentions JavaScript"
    if len(text) < _SHORT_FOREIGN and next(iter(languages(text)), None) != "en":
        return f"under {_SHORT_FOREIGN} characters, and not English"
    return None


def check_languages(settings: Language) -> None:
    codes = {name: code for name, code in pycld2.LANGUAGES if name in pycld2.DETECTED_LANGUAGES}
    for given in settings.keep:
        if given not in codes.values():
            named = codes.get(given.upper())
            advice = f"Did you mean '{named}'?" if named else suggestion(given.lower(), set(codes.values()))
            raise MtnlgError(f"language.keep: '{given}' is not one of CLD2's language codes. {advice}")
