"""MatMul  ->  FusedMatMul<simple>, where the batch dimensions are equal or b has rank 2"""

from opweld import Builder, Value, require, rule


@rule(lambda op, a, b: a @ b)
def _nothing_broadcasts(op: Builder, a: Value, b: Value) -> Value:
    left, right = a.known_shape(), b.known_shape()
    require(len(left) >= 2 and len(right) >= 2, f"both operands must have rank >= 2; got {len(left)} and {len(right)}")
    require(
        len(right) == 2 or left[:-2] == right[:-2],
        f"the batch dimensions may broadcast: expected equal ones; got {left[:-2]} and {right[:-2]}",
    )
    return op.FusedMatMul(a, b, simple=1)


RULES = [_nothing_broadcasts]
