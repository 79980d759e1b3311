"""Symbolic dimensions. `a == b` is true only where the two are equal in every request."""

import itertools
import math
from collections.abc import Collection, Iterable, Sequence

type Term = tuple[tuple[str, ...], int]  # a product of symbols, and its coefficient

_MAX_PRODUCT_SIZE = 1024
_MAX_SUM_TERMS = 64
_serial = itertools.count()


class Expr:
    """A polynomial with integer coefficients over symbols that stand for sizes."""

    __slots__ = ("covers", "limit_of", "terms")

    def __init__(self, terms: tuple[Term, ...]) -> None:
        self.terms = terms
        self.covers: frozenset[Dim] = frozenset()  # the dimensions that were broadcast to make this one
        self.limit_of: Expr | None = None  # set where this is min(limit_of, a constant above 1)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Expr) and self.terms == other.terms

    def __hash__(self) -> int:
        return hash(self.terms)

    def __add__(self, other: Dim) -> Dim:
        return self if other == 0 else _combine_terms([*self.terms, *get_terms(other)])

    def __mul__(self, other: Dim) -> Dim:
        if other == 1:
            return self
        if _measure_size(self) * _measure_size(other) > _MAX_PRODUCT_SIZE:  # bounds the growth under squaring
            return derive_symbol("product", frozenset((self, other)))
        return _combine_terms((tuple(sorted(a + b)), m * n) for a, m in self.terms for b, n in get_terms(other))

    def __sub__(self, other: Dim) -> Dim:
        return self + other * -1

    def __rsub__(self, other: Dim) -> Dim:
        return self * -1 + other

    __radd__ = __add__
    __rmul__ = __mul__

    def __repr__(self) -> str:
        products = ("*".join(([str(n)] if n != 1 or not names else []) + list(names)) for names, n in self.terms)
        return "+".join(products)


Dim = int | Expr  # no `type` statement, so that plugins can use it in isinstance
type Shape = tuple[Dim, ...]


def get_terms(dim: Dim) -> tuple[Term, ...]:
    return dim.terms if isinstance(dim, Expr) else (((), dim),)


def _measure_size(dim: Dim) -> int:
    return sum(1 + len(names) + coefficient.bit_length() // 64 for names, coefficient in get_terms(dim))


def _combine_terms(terms: Iterable[Term]) -> Dim:
    sums: dict[tuple[str, ...], int] = {}
    for names, coefficient in terms:
        sums[names] = sums.get(names, 0) + coefficient
    nonzero_terms = tuple(sorted(term for term in sums.items() if term[1]))
    return Expr(nonzero_terms) if any(names for names, _ in nonzero_terms) else sums.get((), 0)


def add_sizes(sizes: Sequence[Dim]) -> Dim:
    """The sum of non-negative dimensions. A long one is a new symbol, so that a chain of sums takes linear memory."""
    total = _combine_terms(term for size in sizes for term in get_terms(size))
    return derive_symbol("sum", total) if len(get_terms(total)) > _MAX_SUM_TERMS else total


def make_symbol(name: str) -> Expr:
    return Expr((((name,), 1),))


def make_unknown() -> Expr:
    """A dimension that is equal to no other."""
    return make_symbol(f"?{next(_serial)}")


_derived_names: dict[tuple[object, ...], str] = {}
_positivity_conditions: dict[str, Collection[Dim]] = {}  # an unnamed size is not 0 where none of these is
_MAX_COVERED_SYMBOLS = 64
_MAX_CACHED_SYMBOLS = 100_000
_MAX_PROOF_DEPTH = 8


def derive_symbol(*key: object) -> Expr:
    """The result of a function that polynomials cannot express; equal keys give equal dimensions."""
    if len(_derived_names) > _MAX_CACHED_SYMBOLS:
        _derived_names.clear()  # eviction only loses equalities, which is safe
    return make_symbol(_derived_names.setdefault(key, f"?{next(_serial)}"))


def mark_positive(size: Expr, others: Collection[Dim] = ()) -> Expr:
    """Record that the symbol `size` is nonzero if all of `others` are. Without `others`, it is an input dimension."""
    if len(_positivity_conditions) > _MAX_CACHED_SYMBOLS:
        _positivity_conditions.clear()
    _positivity_conditions[repr(size)] = others
    return size


def can_be_zero(dim: Dim, empty: Collection[str] = (), depth: int = 0) -> bool:
    """Whether `dim` can be 0 in a request in which only the input dimensions named in `empty` are 0."""

    def is_symbol_possibly_zero(name: str) -> bool:
        if name in empty or not name.startswith("?"):
            return name in empty
        others = _positivity_conditions.get(name) if depth < _MAX_PROOF_DEPTH else None
        return others is None or any(can_be_zero(other, empty, depth + 1) for other in others)

    return not is_nonnegative(dim) or all(any(map(is_symbol_possibly_zero, names)) for names, n in get_terms(dim) if n)


def multiply_dims(dims: Iterable[Dim]) -> Dim:
    return math.prod(dims)


def is_nonnegative(dim: Dim) -> bool:
    return all(coefficient >= 0 for _, coefficient in get_terms(dim))


def divide_exactly(dim: Dim, divisor: Dim) -> Dim | None:
    """The quotient, where it is exact in every request."""
    if dim == divisor != 0:
        return 1
    if divisor == 0:
        return None
    if len(get_terms(divisor)) > 1:  # such as past + new; only a quotient of one term is found
        first = _combine_terms(get_terms(divisor)[:1])
        candidates = (divide_exactly(_combine_terms([term]), first) for term in get_terms(dim))
        return next(
            (candidate for candidate in candidates if candidate is not None and candidate * divisor == dim), None
        )
    ((factors, scale),) = get_terms(divisor)
    quotient = []
    for names, coefficient in get_terms(dim):
        rest = list(names)
        for factor in factors:
            if factor not in rest:
                return None
            rest.remove(factor)
        if coefficient % scale:
            return None
        quotient.append((tuple(rest), coefficient // scale))
    return _combine_terms(quotient)


def floor_divide(dim: Dim, divisor: int) -> Dim:
    if isinstance(dim, int):
        return dim // divisor
    exact = divide_exactly(dim, divisor)
    return derive_symbol("floor_divide", dim, divisor) if exact is None else exact


def compute_min(a: Dim, b: Dim) -> Dim:
    if is_nonnegative(a - b):
        return b
    if is_nonnegative(b - a):
        return a
    result = mark_positive(derive_symbol("min", frozenset((a, b))), (a, b))
    for size, limit in ((a, b), (b, a)):
        if isinstance(size, Expr) and isinstance(limit, int) and limit > 1:
            result.limit_of = size
    return result


def broadcast_dim(a: Dim, b: Dim) -> Dim:
    """What two dimensions broadcast to in a request that is valid."""
    if a == b or b == 1:
        return a
    if a == 1:
        return b
    if isinstance(a, int) and isinstance(b, int):  # no request is valid, so nothing is proved and nothing fuses
        return derive_symbol("broadcast", frozenset((a, b)))
    if isinstance(a, int) or isinstance(b, int):
        return a if isinstance(a, int) else b
    for larger, smaller in ((a, b), (b, a)):
        if smaller.limit_of == larger or (smaller.covers or {smaller}) <= larger.covers:
            return larger
    members = (a.covers or frozenset([a])) | (b.covers or frozenset([b]))
    if len(members) > _MAX_COVERED_SYMBOLS:  # a sum of many inputs would otherwise take quadratic memory
        members = frozenset((a, b))
    result = mark_positive(derive_symbol("broadcast", members), members)
    result.covers = members
    return result


def broadcast_shapes(*shapes: Shape) -> Shape:
    result = max(shapes, key=len)
    for shape in shapes:
        if shape and shape != result:
            extra = len(result) - len(shape)
            result = result[:extra] + tuple(map(broadcast_dim, result[extra:], shape, strict=True))
    return result


def fits(shape: Shape | None, into: Shape | None) -> bool:
    """Whether broadcasting `shape` against `into` provably leaves `into` as it is."""
    if shape == ():
        return True
    return shape is not None and into is not None and broadcast_shapes(into, shape) == into


def find_zero_copy_axes(source: Shape | None, target: Sequence[Dim]) -> list[int]:
    """The axes where a computed size of 0 would make a Reshape copy another size from its input."""
    free = [axis for axis, dim in enumerate(target) if not isinstance(dim, int) or dim <= 0]
    if source is not None and len(free) == 1 and multiply_dims(source) == multiply_dims(target):
        return []  # the one size is then the same either way, or the request is not valid
    computed = (axis for axis in free if isinstance(target[axis], Expr))
    return [axis for axis in computed if source is None or source[axis : axis + 1] not in ((), (target[axis],))]


def infer_reshape(source: Shape | None, target: Sequence[Dim], allow_zero: bool = False) -> Shape:
    """The output shape of a Reshape. `target` may hold 0 and -1; its computed sizes are assumed to be nonzero."""
    result = list(target)
    for axis in () if allow_zero else find_zero_copy_axes(source, target):
        if can_be_zero(target[axis]):
            result[axis] = (
                make_unknown() if source is None else derive_symbol("unless zero", target[axis], source[axis])
            )
    for axis, dim in enumerate(target):
        if dim == 0 and not allow_zero:
            result[axis] = make_unknown() if source is None else source[axis]
        elif dim != -1 and not is_nonnegative(dim):
            result[axis] = make_unknown()
    if -1 in result:
        missing = (
            None
            if source is None
            else divide_exactly(multiply_dims(source), multiply_dims(dim for dim in result if dim != -1))
        )
        result[result.index(-1)] = make_unknown() if missing is None else missing
    return tuple(result)


def reshape_target(source: Shape | None, result: Shape | None) -> list[int] | None:
    """A constant Reshape target (with 0 and -1) that turns `source` into `result`, if there is one."""
    if source is None or result is None or 0 in result:
        return None
    target = [
        dim if isinstance(dim, int) else 0 if source[axis : axis + 1] == (dim,) else -1
        for axis, dim in enumerate(result)
    ]
    if -1 in target and any(can_be_zero(source[axis]) for axis, size in enumerate(target) if size == 0):
        # For an empty tensor, -1 can only be inferred from the axes that are not copied.
        before, after = (
            [dim for axis, dim in enumerate(shape) if target[axis : axis + 1] != [0]] for shape in (source, result)
        )
        if multiply_dims(before) != multiply_dims(after):
            return None
    return target if target.count(-1) <= 1 else None


def matches_sizes(shape: Shape | None, sizes: Sequence[int]) -> bool:
    """Whether an array of these sizes agrees with all that is known of the shape."""
    pairs = zip(shape or (), sizes, strict=False)
    return shape is None or (len(shape) == len(sizes) and all(dim == n for dim, n in pairs if isinstance(dim, int)))


def static(shape: Sequence[Dim] | None) -> list[int] | None:
    """The sizes, where all are known."""
    if shape is None:
        return None
    sizes = [dim for dim in shape if isinstance(dim, int)]
    return sizes if len(sizes) == len(shape) else None
