"""OLMo 2: norms after attention and the MLP, not before them, and across all query and key heads."""

from mtnlg.huggingface.families.base import Family, usual_fields
from mtnlg.huggingface.families.llama import ATTENTION_BIAS, COMMON_FIELDS, LLAMA, OUTPUT_NORMS, QK_NORMS

OLMO2 = Family(
    model_type="olmo2",
    architecture="Olmo2ForCausalLM",
    constants=LLAMA.constants | {"input_norms": False, "output_norms": True, "qk_norm": "all"},
    fields=COMMON_FIELDS | ATTENTION_BIAS | usual_fields(vocab=50304) | {"norm_eps": ("rms_norm_eps", 1e-5)},
    names={**LLAMA.names, **QK_NORMS, **OUTPUT_NORMS},
)
