"""Makes graphs smaller and more alike, so that each fusion needs one rule."""

import opweld
from opweld_simplify import canonical_forms, duplicates, folding, no_ops, shape_arithmetic


@opweld.hookimpl
def opweld_operators() -> list[opweld.Operator]:
    return [shape_arithmetic.DIMENSIONS]


@opweld.hookimpl
def opweld_passes() -> list[opweld.Pass]:
    return [
        opweld.Pass("fold_constants", folding.fold_constants, "simplify", config=folding.LIMITS),
        opweld.Pass(
            "shape_arithmetic", shape_arithmetic.simplify_shape_arithmetic, "simplify", after=["fold_constants"]
        ),
        opweld.Pass("drop_no_ops", no_ops.RULES, "simplify", after=["shape_arithmetic"]),
        opweld.Pass("merge_duplicates", duplicates.merge_duplicates, "simplify", after=["drop_no_ops"]),
        opweld.Pass(
            "one_spelling", canonical_forms.RULES, "simplify", after=["merge_duplicates"], phase="canonicalize"
        ),
    ]


@opweld.hookimpl
def opweld_kernels() -> list[opweld.Kernel]:
    return [shape_arithmetic.dimensions]
