"""x * cos + Concat(-x[half:], x[:half]) * sin  ->  Rotate(x, cos, sin)

Also matches interleaved pairs, separately computed halves, and a Concat with the unrotated part of the head.
"""

from opweld import Builder, Context, Decline, Node, Pattern, PatternBuilder, Value, dims, require, rule


def _match_column_slice(part: Value) -> tuple[Value, range] | None:
    """The tensor that `part` is sliced from along the last axis, and the column range."""
    node = part.made_by("Slice", "Split")
    shape = node and node.input(0).shape
    if not node or not shape or not isinstance(shape[-1], int):
        return None
    if node.op == "Split":
        widths = dims.static([item.known_shape()[-1] for item in node.outputs])
        if widths is None or node.attrs["axis"] % len(shape) != len(shape) - 1:
            return None
        index = node.outputs.index(part)
        return node.input(0), range(sum(widths[:index]), sum(widths[: index + 1]))
    defaults = {3: [0], 4: [1]}
    start, end, axis, step = (x.ints if (x := node.optional(index)) else defaults[index] for index in range(1, 5))
    if not (start and end and step) or axis not in ([-1], [len(shape) - 1]) or step[0] < 1:
        return None
    return node.input(0), range(shape[-1])[start[0] : end[0] : step[0]]


def _match_pairs(a: Value, b: Value) -> tuple[Value, int, bool] | None:
    """(x, pairs, interleaved) if `a` and `b` are the first and second elements of all pairs of x."""
    first, second = _match_column_slice(a), _match_column_slice(b)
    if not first or not second or first[0] is not second[0] or first[0].known_shape()[-1] != 2 * len(first[1]):
        return None
    x, pairs = first[0], len(first[1])
    if (first[1], second[1]) == (range(pairs), range(pairs, 2 * pairs)):
        return x, pairs, False
    return (x, pairs, True) if (first[1], second[1]) == (range(0, 2 * pairs, 2), range(1, 2 * pairs, 2)) else None


def _is_pair_concat(joined: Value, a: Value, interleaved: bool) -> bool:
    """Whether `joined` restores the original column order from two tensors with the shape of `a`."""
    node, shape = joined.producer, a.known_shape()
    if node and node.op != "Concat":
        stack = node.input(0)
        return (
            interleaved
            and stack.shape == (*shape, 2)
            and joined.shape == (*shape[:-1], 2 * shape[-1])
            and _is_last_axis_concat(stack)
        )
    return not interleaved and _is_last_axis_concat(joined)


def _is_last_axis_concat(joined: Value) -> bool:
    return bool(joined.producer and joined.producer.attrs["axis"] in (-1, len(joined.known_shape()) - 1))


def _build_concat_pattern(op: PatternBuilder, first: Pattern, second: Pattern) -> Pattern:
    """Matches a Concat, or a stack followed by a Reshape."""
    columns = (op(["Unsqueeze", "Reshape"], part, ...) for part in (first, second))
    return op.one_of(op.Concat(first, second), op.Reshape(op.Concat(*columns), ...)).named("joined")


def _build_rotate(
    context: Context, node: Node, match: tuple[Value, int, bool], cos: Value, sin: Value, per_pair: bool
) -> Value:
    x, pairs, interleaved = match
    table_shape = (*x.known_shape()[:-1], pairs if per_pair else 2 * pairs)
    require(
        pairs and dims.fits(cos.shape, table_shape) and dims.fits(sin.shape, table_shape),
        f"cos and sin must broadcast to {table_shape}; got {cos.shape} and {sin.shape}",
    )
    context.require_no_decision(node.output)
    return context.op.Rotate(x, cos, sin, pairs=pairs, interleaved=int(interleaved), per_pair=int(per_pair))


@rule(lambda op, x, a, b, cos, sin: x * cos + _build_concat_pattern(op, -b, a) * sin)
def _whole(
    context: Context, node: Node, *, x: Value, a: Value, b: Value, cos: Value, sin: Value, joined: Value
) -> Value | None:
    match = _match_pairs(a, b)
    if match is None:
        raise Decline("the rotated operands must be the halves, or the even and odd columns, of one tensor")
    return (
        _build_rotate(context, node, match, cos, sin, False)
        if match[0] is x and _is_pair_concat(joined, a, match[2])
        else None
    )


@rule(lambda op, a, b, cos, sin: _build_concat_pattern(op, a * cos - b * sin, b * cos + a * sin))
def _by_halves(
    context: Context, node: Node, *, a: Value, b: Value, cos: Value, sin: Value, joined: Value
) -> Value | None:
    match = _match_pairs(a, b)
    return (
        _build_rotate(context, node, match, cos, sin, True) if match and _is_pair_concat(joined, a, match[2]) else None
    )


@rule(lambda op, head, cos, sin, tail: op.Concat(op.Rotate(head, cos, sin).named("rotated"), tail))
def _partial(op: Builder, node: Node, head: Value, tail: Value, rotated: Value) -> Value | None:
    first, second = _match_column_slice(head), _match_column_slice(tail)
    if (
        not (first and second and rotated.producer)
        or first[0] is not second[0]
        or not _is_last_axis_concat(node.output)
    ):
        return None
    covers_input = [*first[1], *second[1]] == list(range(len(first[1]) + len(second[1])))
    return (
        op.like(rotated.producer, x=first[0]).output if covers_input and node.output.shape == first[0].shape else None
    )


RULES = [_whole, _by_halves, _partial]
