"""The kernel calls of a mixture of experts. kernels/experts.c explains each."""

from __future__ import annotations

import ctypes

from mtnlg.model.linear import Router
from mtnlg.model.transformer import Activation
from mtnlg_serve.backends.cpu import structs
from mtnlg_serve.backends.cpu.packing import Packed
from mtnlg_serve.backends.cpu.structs import Encoded, Rows, round_up
from mtnlg_serve.backends.cpu.workspace import Workspace


def add_experts(
    space: Workspace,
    prepare: structs.Prepare,
    router: Router,
    router_weights: int,
    up: Packed,
    activation: Activation,
    down: Packed,
) -> structs.Experts:
    """`prepare` has the tokens, encoded and in fp32. The caller sets the result's output and scale."""
    spec, pairs = router.spec, space.step_tokens * router.spec.top_k
    chunks = space.bytes("expert chunks", pairs * ctypes.sizeof(structs.ExpertChunk))
    groups = space.bytes("expert groups", ctypes.sizeof(structs.ExpertChunks))
    structs.ExpertChunks.from_address(groups).chunks = chunks
    inputs, activated = (
        Encoded(space.panels(role, packed.matrix, spec.top_k), packed.matrix.format)
        for role, packed in (("experts' inputs", up), ("experts' activations", down))
    )
    experts = structs.Experts(
        input=prepare.kept,
        selected=prepare.selected,
        router=router_weights,
        experts=spec.experts,
        top_k=spec.top_k,
        renormalize=spec.renormalize,
        first_own=spec.own.start,
        own=len(spec.own),
        scores=space.buffer("router", spec.experts),
        chosen=space.bytes("chosen", 4 * pairs),
        weights=space.bytes("routing weights", 4 * pairs),
        sorted_rows=space.bytes("sorted rows", 4 * pairs),
        next_rows=space.bytes("next rows", 4 * len(spec.own)),
        groups=groups,
        panels=space.panel_count(up.matrix),
        token_panels=prepare.output.panels,
        pair_panels=inputs.panels,
        pair_outputs=space.buffer("experts' outputs", down.outputs, per_token=spec.top_k),
    )

    def matmul(packed: Packed, gated: bool, **fields: Encoded | Rows | int) -> structs.Linear:
        return structs.Linear(
            matrix=packed.matrix,
            bias=space.zeros(len(spec.own) * round_up(packed.outputs) << gated),
            output_strips=round_up(packed.outputs) // structs.STRIP,
            gated=gated,
            work=space.linear_scratch(),
            groups=groups,
            **fields,
        )

    kind = structs.ACTIVATIONS[activation.kind]
    space.calls += [(name, experts) for name in ("score_experts", "choose_experts", "sort_pairs", "gather_pairs")]
    space.calls += [
        ("linear", matmul(up, activation.gated, activation=kind, input=inputs, encoded_output=activated)),
        ("linear", matmul(down, False, input=activated, output=experts.pair_outputs)),
        ("combine_experts", experts),
    ]
    return experts
