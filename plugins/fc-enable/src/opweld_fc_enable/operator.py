"""FC(x, weights, bias, *operands) = Reshape(post_ops(flatten(x) @ weights + bias), reshape)"""

from opweld import Builder, Node, Operator, Rows, Value, dims, post_ops


def _build_definition(op: Builder, node: Node) -> Value:
    x, row_axes = node.input(0), node.attrs["in_num_col_dims"]
    if x.rank != row_axes + 1:
        x = op.Reshape(x, op.Concat(op.Shape(x, end=row_axes), op.Shape(node.input(1), end=1), axis=0), allowzero=1)
    result = op.MatMul(x, node.input(1))
    if bias := node.optional(2):
        result = op.Add(result, bias)
    result = post_ops.spell_out(op, result, node)
    return op.Reshape(result, node.attrs["reshape"]) if "reshape" in node.attrs else result


def _infer_output(node: Node) -> None:
    shape = (*node.input(0).known_shape()[: node.attrs["in_num_col_dims"]], node.input(1).known_shape()[1])
    node.output.dtype = node.input(0).dtype
    node.output.shape = dims.infer_reshape(shape, node.attrs["reshape"]) if "reshape" in node.attrs else shape


def _get_rows(node: Node) -> Rows | None:
    is_row_wise = "reshape" not in node.attrs and node.input(0).rank != node.attrs["in_num_col_dims"]
    return Rows(node.attrs["in_num_col_dims"], parameters=(1, 2)) if is_row_wise else None


FC = Operator(
    "FC",
    _build_definition,
    _infer_output,
    _get_rows,
    inputs=["x", "weights", "bias?"],
    attributes=["in_num_col_dims", "onednn?", "post_ops?", "reshape?"],
)
