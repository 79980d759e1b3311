"""Recipes for float64, int64 and int32 arithmetic."""

from opweld import Recipe, Value, require

DOUBLE_MAPS = """Acos Asin Atan Ceil Cos Cosh Erf Exp Floor Log Reciprocal Relu Round Sigmoid Sin Sinh Softplus Sqrt
    Tan Tanh""".split()
MATMUL_TYPES = ("float64", "int64", "int32")


def double_map(op: str, x: Value) -> Recipe:
    """One of the `DOUBLE_MAPS`, by its name in ONNX, on each element of a float64 tensor."""
    require(
        op in DOUBLE_MAPS and x.dtype == "float64", f"expected one of DOUBLE_MAPS on float64; got {op} on {x.dtype}"
    )
    return Recipe("double_map", {"op": op}, [x])


def wide_matmul(a: Value, b: Value) -> Recipe:
    """ONNX's MatMul of two tensors of one of the `MATMUL_TYPES`."""
    require(
        a.dtype in MATMUL_TYPES and a.dtype == b.dtype,
        f"a and b must have the same element type, one of {MATMUL_TYPES}; got {a.dtype} and {b.dtype}",
    )
    return Recipe("wide_matmul", {}, [a, b])
