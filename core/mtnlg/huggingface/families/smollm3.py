"""SmolLM3: a Llama in which some layers have no RoPE."""

from pydantic import PositiveInt

from mtnlg.config import ModelConfig
from mtnlg.errors import MtnlgError
from mtnlg.huggingface.families.base import Family, Fields, checked, usual_fields
from mtnlg.huggingface.families.llama import LLAMA, QWEN2
from mtnlg.huggingface.layer_types import read_layer_types


def _by_layer(config: ModelConfig, unread: Fields) -> Fields:
    interval = checked(unread, "no_rope_layer_interval", PositiveInt, 4)
    # Despite its name, a 1 in this list means that the layer has RoPE.
    has_rope = checked(unread, "no_rope_layers", list[int], [(x + 1) % interval for x in range(config.layers)])
    if len(has_rope) < config.layers:
        raise MtnlgError(f"no_rope_layers has {len(has_rope)} entries. Give one for each of {config.layers} layers.")
    nope = [layer for layer in range(config.layers) if not has_rope[layer]]
    sliding = nope if unread.get("use_sliding_window") else []
    return {"nope_layers": nope} | read_layer_types(config, unread, lambda layer: layer in sliding)


SMOLLM3 = Family(
    model_type="smollm3",
    architecture="SmolLM3ForCausalLM",
    constants=LLAMA.constants,
    fields={
        **LLAMA.fields,
        **usual_fields(layers=36, hidden=2048, heads=16, kv_heads=4, context=32768, vocab=128256),
        **usual_fields(tied_head=True, window=None),
    },
    defaults={"rope_theta": 2e6},
    names=LLAMA.names,
    derive=_by_layer,
    write=lambda x: QWEN2.write(x) | {"no_rope_layers": [int(i not in x.nope_layers) for i in range(x.layers)]},
)
