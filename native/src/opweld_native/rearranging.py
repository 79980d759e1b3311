"""The recipe for a sequence of reshapes and transposes."""

from collections.abc import Sequence

from opweld import Recipe, Value


def rearrange(
    x: Value, steps: Sequence[int | Sequence[int]], targets: Sequence[Value], *, for_convolution: bool = False
) -> Recipe:
    """Applies `steps` in order. They copy x at most once, unless a Reshape's sizes do not divide the others.

    A step is the `perm` of a Transpose, or the `allowzero` of a Reshape, which takes the next of the `targets`.
    `for_convolution` prefers a channels-last result.
    """
    return Recipe("rearrange", {"steps": steps, "for_convolution": for_convolution}, [x, *targets])
