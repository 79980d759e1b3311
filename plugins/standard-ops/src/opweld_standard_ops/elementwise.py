"""Element-wise operators."""

import opweld_native as native
from opweld import ELEMENTWISE, Node, Priority, Recipe, kernel, require
from opweld_native import wide

COMPARISONS = ("Equal", "Less", "LessOrEqual", "Greater", "GreaterOrEqual", "IsNaN", "IsInf", "And", "Or", "Xor", "Not")
ARITHMETIC = ("Add", "Sub", "Mul", "Div", "Min", "Max", "Neg", "Abs", "Sign", "Mod", "Pow", "Clip")
BITWISE = ("BitwiseAnd", "BitwiseOr", "BitwiseXor", "BitwiseNot")
CAST_TYPES = (*native.NUMBER_TYPES, "int16", "uint16", "float16", "bfloat16")


@kernel(
    *sorted(ELEMENTWISE - {*COMPARISONS, "Cast", "Where", "Mod"}), dtypes=["float32"], priority=Priority.SPECIALIZED
)
def float_map(node: Node) -> Recipe:
    program = native.ElementwiseProgram()
    program.add(node)
    return program.recipe()


@kernel(*COMPARISONS, *ARITHMETIC, *BITWISE, dtypes=native.NUMBER_TYPES)
def scalar_op(node: Node) -> Recipe:
    dtypes = [value.dtype for value in node.operands]
    require(len(set(dtypes)) == 1, f"the operands must have one element type; got {dtypes}")
    require(
        node.input(0).dtype != "float32" or node.op in (*COMPARISONS, "Mod"),
        f"{node.op} on float32 belongs to float_map",
    )
    return native.standard(node)


@kernel(*wide.DOUBLE_MAPS, dtypes=["float64"])
def double_map(node: Node) -> Recipe:
    return wide.double_map(node.op, node.input(0))


@kernel("Where")
def where(node: Node) -> Recipe:
    require(
        node.output.dtype in native.ELEMENT_TYPES, f"the element type is {node.output.dtype}; expected a numeric type"
    )
    return native.standard(node)


@kernel("Cast", "CastLike", dtypes=CAST_TYPES)
def cast(node: Node) -> Recipe:
    source, target = str(node.input(0).dtype), str(node.output.dtype)
    require(target in CAST_TYPES, f"the output type must be one of {CAST_TYPES}; got {target}")
    rounds_twice = (source, target) in (("float64", "float16"), ("float64", "bfloat16"))
    require(not rounds_twice, f"casting {source} to {target} through float32 would round twice")
    return native.standard(node)


KERNELS = [float_map, double_map, scalar_op, where, cast]
