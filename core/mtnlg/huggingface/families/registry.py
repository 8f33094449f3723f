"""The supported Hugging Face model families: every `Family` in a file of this folder."""

from importlib import import_module
from pkgutil import iter_modules

from mtnlg.config import ModelConfig
from mtnlg.errors import MtnlgError
from mtnlg.huggingface import families
from mtnlg.huggingface.families.base import Family

_MODULES = [f"{families.__name__}.{module.name}" for module in iter_modules(families.__path__)]
FAMILIES = {
    found.model_type: found
    for module in _MODULES
    if module != __name__
    for found in vars(import_module(module)).values()
    if isinstance(found, Family)
}


def export_families(config: ModelConfig) -> list[Family]:
    """Those to try for an export, the likeliest first. A variant follows the family that it extends, and so wins."""
    if config.model_type is not None:
        if config.model_type not in FAMILIES:
            raise MtnlgError(f"model_type {config.model_type!r} is not supported. Use {', '.join(sorted(FAMILIES))}.")
        return [FAMILIES[config.model_type]]
    usual = [family for family in FAMILIES.values() if family.matches and family.matches(config)][-1]
    decoders = [family for family in FAMILIES.values() if family.constants["family"] != "bert"]
    decoders.sort(key=lambda family: family.matches is None)  # Those with `matches` are the best known.
    return [usual] if config.is_encoder else [usual, *(family for family in decoders if family is not usual)]
