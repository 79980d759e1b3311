"""The attributes that the fused operators take from LayerNormalization and RMSNormalization."""

from typing import Any

from opweld import Builder, Node, Value, require

NORMS = ("LayerNormalization", "RMSNormalization")
ATTRIBUTES = ("axis", "epsilon", "centers")


def get_attributes(norm: Node) -> dict[str, Any]:
    require(len(norm.outputs) == 1, f"expected 1 output, without Mean and InvStdDev; got {len(norm.outputs)}")
    rank = len(norm.input(0).known_shape())
    require(-rank <= norm.attrs["axis"] < rank, f"axis must be in [{-rank}, {rank}); got {norm.attrs['axis']}")
    axis = norm.attrs["axis"] % rank - rank
    return {"axis": axis, "epsilon": norm.attrs["epsilon"], "centers": int(norm.op == "LayerNormalization")}


def build_norm(op: Builder, fused: Node, x: Value, scale: Value, bias: Value | None) -> Value:
    name = NORMS[not fused.attrs["centers"]]
    return op.node(name, [x, scale, bias], {key: fused.attrs[key] for key in ("axis", "epsilon")}).output
