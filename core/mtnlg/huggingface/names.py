"""The name table: which Hugging Face tensors make up each of ours. Import and export both read it."""

from __future__ import annotations

from dataclasses import dataclass

from mtnlg.config import ModelConfig
from mtnlg.regions import Region, shape_of, whole, with_axis
from mtnlg.sharding import stored_entries

# Several names: one for each fused segment.
_GPT2 = {
    "embedding.tokens": ("transformer.wte",),
    "embedding.positions": ("transformer.wpe",),
    "attention_norm": ("transformer.h.{}.ln_1",),
    "qkv": ("transformer.h.{}.attn.c_attn",),
    "attention_output": ("transformer.h.{}.attn.c_proj",),
    "mlp_norm": ("transformer.h.{}.ln_2",),
    "mlp_up": ("transformer.h.{}.mlp.c_fc",),
    "mlp_down": ("transformer.h.{}.mlp.c_proj",),
    "head.norm": ("transformer.ln_f",),
    "head.output": ("lm_head",),
}
_LLAMA = {
    "embedding.tokens": ("model.embed_tokens",),
    "attention_norm": ("model.layers.{}.input_layernorm",),
    "qkv": tuple(f"model.layers.{{}}.self_attn.{part}_proj" for part in "qkv"),
    "attention_output": ("model.layers.{}.self_attn.o_proj",),
    "mlp_norm": ("model.layers.{}.post_attention_layernorm",),
    "mlp_up": ("model.layers.{}.mlp.gate_proj", "model.layers.{}.mlp.up_proj"),
    "mlp_down": ("model.layers.{}.mlp.down_proj",),
    "head.norm": ("model.norm",),
    "head.output": ("lm_head",),
}


@dataclass(frozen=True)
class Counterpart:
    """The Hugging Face tensor `key`, which holds `region` of our tensor `name`."""

    key: str
    name: str
    region: Region
    transposed: bool  # GPT-2's blocks store [in, out].

    @property
    def shape(self) -> tuple[int, ...]:
        return shape_of(self.region[::-1] if self.transposed else self.region)


def counterparts(config: ModelConfig) -> list[Counterpart]:
    gpt2 = config.positions == "learned"
    found = []
    for entry in stored_entries(config):
        module, _, kind = entry.name.rpartition(".")
        layer = None
        if module.startswith("blocks."):
            _, layer, module = module.split(".")
        theirs = (_GPT2 if gpt2 else _LLAMA)[module]
        sizes = [segment.size for segment in entry.segments] if len(theirs) > 1 else [entry.shape[0]]
        transposed, start = gpt2 and layer is not None and len(entry.shape) == 2, 0
        for pattern, size in zip(theirs, sizes, strict=True):
            region = with_axis(whole(entry.shape), 0, range(start, start + size))
            found.append(Counterpart(f"{pattern.format(layer)}.{kind}", entry.name, region, transposed))
            start += size
    return found
