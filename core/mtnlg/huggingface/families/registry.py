"""The supported Hugging Face model families."""

from mtnlg.config import ModelConfig
from mtnlg.huggingface.families import bert, gpt2, gpt_neox, llama
from mtnlg.huggingface.families.base import Family

_ALL = [bert.BERT, bert.DISTILBERT, bert.MEGATRON, gpt2.GPT2, gpt_neox.NEOX, llama.LLAMA, llama.MISTRAL, llama.QWEN2]
FAMILIES = {family.model_type: family for family in _ALL}


def export_family(config: ModelConfig) -> Family:
    """The family to export as. The last match wins, so a variant is listed after the family that it extends."""
    return [family for family in _ALL if family.matches(config)][-1]
