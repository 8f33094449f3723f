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
    """Runs datatrove's ftfy repair, which is slow, on only the lines that might need it."""

    config: TextFixerConfig

    def __init__(self) -> None:
        super().__init__()
        self._plain = self.config._replace(explain=False)
        self._markup = self._plain._replace(unescape_html=False)

    def format(self, text: str) -> str:
        parts, done, first_tag = [], 0, text.find("<")
        while suspect := _SUSPECT.search(text, done):
            start = text.rfind("\n", 0, suspect.start()) + 1
            end = text.find("\n", start) + 1 or len(text)
            # From the first tag on, ftfy leaves HTML entities alone.
            self.config = self._markup if 0 <= first_tag < end else self._plain
            parts += [text[done:start], super().format(text[start:end])]
            done = end
        return "".join([*parts, text[done:]])


def languages(text: str) -> dict[str, float]:
    """Each main language's fraction of the text, largest first, estimated from a few samples."""
    if len(text) > _SAMPLES * _SAMPLE_CHARACTERS:
        starts = (len(text) * index // _SAMPLES for index in range(_SAMPLES))
        text = " ".join(text[start : start + _SAMPLE_CHARACTERS] for start in starts)
    try:
        found = pycld2.detect(text, isPlainText=True, bestEffort=True)
    except (pycld2.error, ValueError):  # It refuses control characters and noncharacters.
        found = pycld2.detect("".join(c if c.isprintable() else " " for c in text), isPlainText=True, bestEffort=True)
    return {code: percent / 100 for _, code, percent, _ in found[2] if code != "un"}


def language_drop_reason(text: str, settings: Language) -> str | None:
    shares = languages(text)
    kept = sum(share for code, share in shares.items() if {code, code.partition("-")[0]} & set(settings.keep))
    if kept >= settings.min_share:
        return None
    return ", ".join(f"{share:.0%} {code}" for code, share in shares.items()) or "no language was recognized"


def cleanup_drop_reason(text: str) -> str | None:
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
