"""The operators of ai.onnx.ml. Most decompose into standard operators; the rest have kernels in this package."""

import opweld
from opweld_ml import columns, encoders, ensembles, features, leaf_functions, linear, maps, string_columns, svm

DECOMPOSED_OPERATORS = [*features.OPERATORS, *linear.OPERATORS]


def _import_operators(context: opweld.Context) -> None:
    names = {operator.name for operator in DECOMPOSED_OPERATORS}
    for node in context.graph.nodes():
        if node.op in names:
            context.replace(node, context.op.expand(node), node.op.rpartition(".")[2])
        elif node.op in (svm.CLASSIFIER, svm.REGRESSOR) and (outputs := svm.lower_svm(context.op, node)):
            context.replace(node, outputs, "bare_svm")


@opweld.hookimpl
def opweld_operators() -> list[opweld.Operator]:
    return [
        *DECOMPOSED_OPERATORS,
        *encoders.OPERATORS,
        *ensembles.OPERATORS,
        *maps.OPERATORS,
        *svm.OPERATORS,
        string_columns.OPERATOR,
    ]


@opweld.hookimpl
def opweld_passes() -> list[opweld.Pass]:
    return [
        opweld.Pass("ml_import", _import_operators, "import"),
        opweld.Pass("ml_leaf_functions", leaf_functions.merge_leaf_functions, "import", after=["ml_import"]),
        opweld.Pass("ml_columns", columns.RULES),
        opweld.Pass("ml_string_columns", string_columns.fuse_string_columns, "lower"),
    ]


@opweld.hookimpl
def opweld_kernels() -> list[opweld.Kernel]:
    return [
        *encoders.KERNELS,
        ensembles.prepare_reference_trees,
        *maps.KERNELS,
        string_columns.find_strings,
        svm.prepare_svm,
    ]
