"""Which spellings are one label, and which cells hold no label at all."""

from __future__ import annotations

import re
import unicodedata
from collections.abc import Collection
from fractions import Fraction

NUMBER = re.compile(r"[-+]?([0-9]+\.?[0-9]*|\.[0-9]+)(e[-+]?[0-9]{1,2})?", re.IGNORECASE)

_COMMA_NUMBER = re.compile(r"[-+]?([0-9]+[.\s])*[0-9]+,[0-9]+")
_NO_NUMBER = re.compile(r"nan?|n/a|null|[-+]?inf(inity)?|#.*[!?]|#n/a", re.IGNORECASE)
# What spreadsheets (in any language), pandas, R and databases write for a missing value. `None` is a common class.
_MISSING = re.compile(r"#N/?[A-Z]|#[^\sa-z]+[!?]|Err:[0-9]+|<NA>|NA|N/A|n/a|NaN|nan|NULL|null|\\N")
_PLACEHOLDERS = {"-", "--", "\u2013", "\u2014", "?", ".", "None", "none"}
_PLAIN_MARKS = str.maketrans("\u2018\u2019\u201c\u201d\u2010\u2013\u2014", "''\"\"---")
_INVISIBLE = dict.fromkeys(map(ord, "\u00ad\u200b\u200e\u200f\u2060\ufeff"))


def tidy(name: str) -> str:
    """Without the differences that nobody can see: the Unicode form, invisible characters and kinds of space."""
    name = " ".join(unicodedata.normalize("NFC", name.translate(_INVISIBLE)).split())
    return plain if NUMBER.fullmatch(plain := name.replace("\u2212", "-")) else name


def canonical_number(name: str) -> str:
    """Makes "1.0" and a full-width 1 into "1"."""
    if NUMBER.fullmatch(narrow := unicodedata.normalize("NFKC", name)):
        name = narrow
    return str(int(float(name))) if NUMBER.fullmatch(name) and "." in name and float(name).is_integer() else name


def class_key(name: str) -> str:
    """Equal for spellings of one class. Single letters keep their case, as in handwriting."""
    name = unicodedata.normalize("NFKC", tidy(name))
    if NUMBER.fullmatch(name):
        return str(Fraction(name)) if len(name) < 100 else name
    word = name.translate(_PLAIN_MARKS).rstrip(".,;").strip("'\"")
    if len(word) > 2 and word[-1].isalpha():  # Typed as a sentence, or quoted.
        name = word
    return name if len(name) == 1 else name.casefold()


def missing_marker(names: Collection[str]) -> str | None:
    """A label that stands for no value. A dash is one beside words, as in SNLI, but not beside `+`."""
    others = [name for name in names if name not in _PLACEHOLDERS]
    among_numbers = bool(others) and all(map(NUMBER.fullmatch, others))
    among_words = bool(others) and all(any(map(str.isalnum, name)) for name in others)
    for name in names:
        is_placeholder = name in _PLACEHOLDERS and (among_numbers if name.isalpha() else among_words)
        if is_placeholder or _MISSING.fullmatch(name):
            return name
    return None


def malformed_number(names: Collection[str]) -> str | None:
    """It would become a class of its own, and turn a regression into a classification."""
    numbers = [float(name) for name in names if NUMBER.fullmatch(name)]
    words = [name for name in names if not NUMBER.fullmatch(name)]
    are_malformed = all(_COMMA_NUMBER.fullmatch(word) or (numbers and _NO_NUMBER.fullmatch(word)) for word in words)
    return words[0] if words and (are_malformed or not all(map(float.is_integer, numbers))) else None
