"""Translates ONNX's element-wise operators and reductions into a program for the native element-wise kernel."""

import dataclasses
import functools
from collections.abc import Sequence
from numbers import Integral, Real
from typing import NamedTuple

import numpy as np

from opweld import Builder, Decline, Kernel, Node, Operator, PostOp, Recipe, Value, post_ops, require
from opweld_native.recipes import NUMBER_TYPES, require_float32

MAX_INPUTS = 15
MAX_INSTRUCTIONS = 48
_MAX_REGISTERS = 64

UNARY_FUNCTIONS = frozenset(
    """identity relu leaky_relu clip linear abs neg square cube sqrt reciprocal exp log erf tanh sigmoid gelu_erf
    gelu_tanh swish hard_swish hard_sigmoid mish softplus softsign elu floor ceil round sin cos tan atan sign asin acos
    sinh cosh asinh acosh atanh""".split()
)
BINARY_FUNCTIONS = frozenset("add sub mul div min max prelu less less_equal equal keep_if keep_unless pow".split())
# By operator, the reduction and the function that follows it.
REDUCTIONS = {
    "ReduceSum": ("reduce_sum", None),
    "ReduceMean": ("reduce_mean", None),
    "ReduceMax": ("reduce_max", None),
    "ReduceMin": ("reduce_min", None),
    "ReduceL1": ("reduce_l1", None),
    "ReduceSumSquare": ("reduce_sum_square", None),
    "ReduceL2": ("reduce_sum_square", "sqrt"),
    "ReduceLogSum": ("reduce_sum", "log"),
}

_UNARY = """Acos Acosh Asin Asinh Atan Atanh Ceil Cos Cosh Erf Exp Floor Log Neg Reciprocal Round Sign Sin Sinh Softsign
    Tan""".split()
_BINARY = {"Sum": "add", "Mean": "add"} | {op: op.lower() for op in "Add Sub Mul Div Min Max PRelu Pow".split()}
_LOGICAL = {"And": "min", "Or": "max", "Xor": "sub"}
_COMPARISONS = {"Less": "less", "LessOrEqual": "less_equal", "Equal": "equal"}
_SWAPPED_COMPARISONS = {"Greater": "less", "GreaterOrEqual": "less_equal"}
_POWERS = {1: "identity", 2: "square", 3: "cube", -1: "reciprocal"}

Instruction = tuple[str, float, float, int, int] | tuple[str, float, float, int, int, Sequence[int]]
Operand = Value | int  # an input, or the result of the instruction at that index
_NEXT_OPERAND = -1  # as a post-op's argument


class _Instruction(NamedTuple):
    function: PostOp
    x: Operand
    y: Operand
    axes: Sequence[int] = ()  # of a reduction


class ElementwiseProgram:
    """Add nodes, producers first. The last one's output, which is float32, is the result.

    Intermediate values are float32 too, or booleans, which the kernel stores as 0 and 1.
    """

    def __init__(self) -> None:
        self._instructions: list[_Instruction] = []
        self._results: dict[Value, Operand] = {}
        self._output: Value | None = None

    def add(self, node: Node) -> None:
        """Declines an operator that the kernel does not implement."""
        if node.op in (*_LOGICAL, *_COMPARISONS, *_SWAPPED_COMPARISONS, "Not", "Where", "Cast"):
            self._results[node.output] = self._translate_logic(node)
        elif node.op in REDUCTIONS:
            self._results[node.output] = self._translate_reduction(node)
        else:
            require_float32(
                *(node.inputs[:1] if node.op == "Pow" and node.input(1).scalar is not None else node.inputs)
            )
            self._results[node.output] = self._translate_arithmetic(node)
        self._output = node.output

    def recipe(self) -> Recipe:
        """Declines a program that is too large."""
        live = self._get_live_instructions()
        inputs = list(dict.fromkeys(item for _, x, y, _ in live.values() for item in (x, y) if isinstance(item, Value)))
        require(len(inputs) <= MAX_INPUTS, f"expected at most {MAX_INPUTS} inputs; got {len(inputs)}")
        require(len(live) <= MAX_INSTRUCTIONS, f"expected at most {MAX_INSTRUCTIONS} operations; got {len(live)}")
        registers = {item: index for index, item in enumerate([*inputs, *live])}
        instructions = [
            (*function, registers[x], registers[y], *([axes] if axes else [])) for function, x, y, axes in live.values()
        ]
        return Recipe("elementwise", {"program": instructions}, inputs)

    def append_to(self, layer: Recipe, layer_output: Value) -> Recipe:
        """`layer` with this program as further post-ops. The program reads the layer's result as `layer_output`.

        `layer` is from `packed.fc` or a convolution of `layers`. No other input may enlarge its result.
        Declines a reduction, and a program that is too large.
        """
        items: list[tuple[str | float, ...]] = list(layer.attrs.get("post_ops") or ())
        inputs = list(layer.inputs or ())
        arguments: dict[Operand, int] = {layer_output: len(items)}
        for index, (function, x, y, axes) in self._get_live_instructions().items():
            require(not axes, f"an epilogue must be element-wise; got {function.kind}")
            if x not in arguments and y not in arguments and function.kind in BINARY_FUNCTIONS:
                assert isinstance(x, Value)  # a post-op has at most one operand, so the first is loaded separately
                items.append((*PostOp("identity"), _NEXT_OPERAND, _NEXT_OPERAND))
                inputs.append(x)
                arguments[x] = len(items)
            inputs += [item for item in dict.fromkeys((x, y)) if isinstance(item, Value) and item not in arguments]
            items.append((*function, arguments.get(x, _NEXT_OPERAND), arguments.get(y, _NEXT_OPERAND)))
            arguments[index] = len(items)
        require_float32(*inputs)
        require(len(inputs) <= MAX_INPUTS, f"expected at most {MAX_INPUTS} inputs; got {len(inputs)}")
        require(len(items) <= MAX_INSTRUCTIONS, f"expected at most {MAX_INSTRUCTIONS} operations; got {len(items)}")
        return dataclasses.replace(layer, attrs={**layer.attrs, "post_ops": items}, inputs=inputs)

    def _get_live_instructions(self) -> dict[int, _Instruction]:
        """The instructions that the result depends on, by index."""
        require(
            self._output and self._output.dtype == "float32",
            f"the result must be float32; got {self._output and self._output.dtype}",
        )
        live: set[Operand] = {len(self._instructions) - 1}
        for index, (_, x, y, _) in reversed(list(enumerate(self._instructions))):
            if index in live:
                live |= {x, y}
        return {index: instruction for index, instruction in enumerate(self._instructions) if index in live}

    def _resolve_operand(self, operand: Operand) -> Operand:
        return self._results.get(operand, operand) if isinstance(operand, Value) else operand

    def _append_instruction(
        self, function: PostOp, x: Operand, y: Operand | None = None, *, axes: Sequence[int] = ()
    ) -> Operand:
        x = self._resolve_operand(x)
        self._instructions.append(_Instruction(function, x, x if y is None else self._resolve_operand(y), axes))
        return len(self._instructions) - 1

    def _match_unary(self, operand: Operand, kind: str) -> Operand | None:
        """The argument of the instruction that computes `operand`, if its function is `kind`."""
        if isinstance(operand, Value):
            return None
        function, x, y, _ = self._instructions[operand]
        return x if function.kind == kind or (kind == "square" and function.kind == "mul" and x == y) else None

    def _translate_reduction(self, node: Node) -> Operand:
        require_float32(node.input(0))
        require(node.attrs["keepdims"], "a fused reduction requires keepdims=1; got 0")
        axes_input = node.optional(1)
        axes = axes_input.known_constant("the axes").ravel().tolist() if axes_input else []
        require(axes, "a fused reduction requires explicit axes; got none")
        kind, following_kind = REDUCTIONS[node.op]
        x = self._resolve_operand(node.input(0))
        # The reduction computes squares and magnitudes as it reads, so they need not be stored.
        if kind == "reduce_sum" and (base := self._match_unary(x, "square")) is not None:
            kind, x = "reduce_sum_square", base
        if kind in ("reduce_sum", "reduce_sum_square") and (base := self._match_unary(x, "abs")) is not None:
            kind, x = "reduce_l1" if kind == "reduce_sum" else kind, base
        result = self._append_instruction(PostOp(kind), x, axes=axes)
        return self._append_instruction(PostOp(following_kind), result) if following_kind else result

    def _translate_logic(self, node: Node) -> Operand:
        x = node.input(0)
        if node.op == "Cast":
            require(
                x.dtype in NUMBER_TYPES and node.output.dtype == "float32",
                f"expected a numeric Cast to float32; got {x.dtype} to {node.output.dtype}",
            )
            return self._append_instruction(PostOp("identity"), x)
        if node.op in _COMPARISONS or node.op in _SWAPPED_COMPARISONS:
            require_float32(*node.inputs)
            if node.op in _SWAPPED_COMPARISONS:
                return self._append_instruction(PostOp(_SWAPPED_COMPARISONS[node.op]), node.input(1), x)
            return self._append_instruction(PostOp(_COMPARISONS[node.op]), x, node.input(1))
        require(x.dtype == "bool", f"the element type is {x.dtype}; expected bool")
        if node.op == "Not":
            return self._append_instruction(PostOp("linear", -1.0, 1.0), x)
        if node.op == "Where":
            require_float32(*node.inputs[1:])
            branches = (
                self._append_instruction(PostOp(kind), node.input(index), x)
                for index, kind in ((1, "keep_if"), (2, "keep_unless"))
            )
            return self._append_instruction(PostOp("add"), *branches)
        require(node.input(1).dtype == "bool", f"the element type is {node.input(1).dtype}; expected bool")
        result = self._append_instruction(PostOp(_LOGICAL[node.op]), x, node.input(1))
        return self._append_instruction(PostOp("abs"), result) if node.op == "Xor" else result

    def _translate_arithmetic(self, node: Node) -> Operand:
        x, attrs = node.input(0), node.attrs
        if node.op == "Pow" and (exponent := node.input(1)).scalar is not None:
            if exponent.scalar in _POWERS and (exponent.rank or 0) <= (x.rank or 0):
                return self._append_instruction(PostOp(_POWERS[int(exponent.scalar)]), x)
            return self._append_instruction(PostOp("pow"), x, Value.of(exponent.known_constant().astype(np.float32)))
        if node.op in _BINARY:
            operands: list[Operand] = list(node.operands)
            result = functools.reduce(functools.partial(self._append_instruction, PostOp(_BINARY[node.op])), operands)
            if node.op == "Mean" or len(operands) == 1:
                return self._append_instruction(PostOp("linear", 1 / len(operands)), result)
            return result
        if node.op in _UNARY:
            return self._append_instruction(PostOp(node.op.lower()), x)
        if node.op in ("Elu", "Selu"):
            return self._append_instruction(PostOp("elu", attrs["alpha"], attrs.get("gamma", 1.0)), x)
        if node.op == "Celu" and attrs["alpha"] > 0:
            return self._append_instruction(
                PostOp("elu", 1.0, attrs["alpha"]), self._append_instruction(PostOp("linear", 1 / attrs["alpha"]), x)
            )
        if node.op == "ThresholdedRelu":
            exceeds_alpha = self._append_instruction(
                PostOp("less"), Value.of(np.asarray(attrs["alpha"], np.float32)), x
            )
            return self._append_instruction(PostOp("keep_if"), x, exceeds_alpha)
        if recognized := post_ops.recognize(node, x):
            return self._append_instruction(recognized[0], x)
        if node.op == "Clip":
            clipped: Operand = x
            for function, bound in zip(("max", "min"), node.inputs[1:], strict=False):
                clipped = clipped if bound is None else self._append_instruction(PostOp(function), clipped, bound)
            return clipped
        raise Decline(f"the element-wise kernel does not implement {node.op}")


def make_definition_kernel(operator: Operator, name: str) -> Kernel:
    """A kernel that runs the operator's definition as one program. It declines what `ElementwiseProgram` declines."""

    def translate_definition(node: Node) -> Recipe:
        results = Builder({operator.name: operator}).expand(node)
        require(len(results) == 1, f"the definition must have 1 output; got {len(results)}")
        translation, visited = ElementwiseProgram(), set(node.operands)

        def add_producers(value: Value) -> None:
            if value not in visited and value.producer:
                visited.add(value)
                for operand in value.producer.operands:
                    add_producers(operand)
                translation.add(value.producer)

        add_producers(results[0])
        return translation.recipe()

    return Kernel(name, (operator.name,), translate_definition)


def eltwise(x: Value, post_ops: Sequence[PostOp], operands: Sequence[Value] = ()) -> Recipe:
    """Standalone post-ops, applied to x in one pass over memory."""
    instructions: list[Instruction] = []
    value, operand = 0, 1
    for kind, alpha, beta in post_ops:
        is_binary = kind in BINARY_FUNCTIONS
        instructions.append((kind, alpha, beta, value, operand if is_binary else value))
        value, operand = len(operands) + len(instructions), operand + is_binary
    return program([x, *operands], instructions)


def program(inputs: Sequence[Value], instructions: Sequence[Instruction]) -> Recipe:
    """Any element-wise computation, in one step.

    An instruction is (function, alpha, beta, x, y), where x and y index first the inputs and then the results
    of earlier instructions. A reduction has its axes as a sixth item. The last result is the output.
    Raises ValueError for a malformed instruction, and declines a program that is too large.
    """
    require_float32(*inputs)
    _validate_instructions(len(inputs), instructions)
    return Recipe("elementwise", {"program": instructions}, inputs)


def _validate_instructions(input_count: int, instructions: Sequence[Sequence[object]]) -> None:
    if not input_count or not instructions:
        raise ValueError(f"expected at least 1 input and 1 instruction; got {input_count} and {len(instructions)}")
    require(input_count <= MAX_INPUTS, f"expected at most {MAX_INPUTS} inputs; got {input_count}")
    max_count = _MAX_REGISTERS - input_count
    require(len(instructions) <= max_count, f"expected at most {max_count} operations; got {len(instructions)}")
    reductions = {kind for kind, _ in REDUCTIONS.values()}
    functions = sorted(UNARY_FUNCTIONS | BINARY_FUNCTIONS | reductions)
    for index, instruction in enumerate(instructions):
        prefix = f"instructions[{index}] is {instruction!r}; expected"
        if not isinstance(instruction, tuple | list) or len(instruction) < 5:
            raise ValueError(f"{prefix} (function, alpha, beta, x, y)")
        function, alpha, beta, x, y, *extra = instruction
        if function not in functions:
            raise ValueError(f"{prefix} one of the functions {', '.join(functions)}")
        if not all(isinstance(parameter, Real) for parameter in (alpha, beta)):
            raise ValueError(f"{prefix} numbers as alpha and beta")
        if not all(isinstance(item, int | np.integer) and 0 <= item < input_count + index for item in (x, y)):
            raise ValueError(f"{prefix} integers from 0 to {input_count + index - 1} as x and y")
        match extra:
            case [] if function not in reductions:
                pass
            case [[_, *_] as axes] if function in reductions and all(isinstance(axis, Integral) for axis in axes):
                pass
            case _:
                raise ValueError(f"{prefix} a list of axes as the sixth item of a reduction, and of no other function")
