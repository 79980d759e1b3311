"""`set_seed`: repeatable draws from a model's random operators."""

import contextlib
import operator
from collections.abc import Iterator
from contextvars import ContextVar

_seed: int | None = None
_default_seed = ContextVar[int | None]("default_seed", default=None)


def set_seed(seed: int) -> None:
    """Sessions made from now on draw the same numbers for the same seed, where a node has no seed of its own."""
    global _seed  # noqa: PLW0603
    _seed = operator.index(seed)


def get_seed() -> int | None:
    return _default_seed.get() if _seed is None else _seed


@contextlib.contextmanager
def use_default_seed(seed: int) -> Iterator[None]:
    """Seeds the sessions that are created in the block, unless the program has called `set_seed`."""
    with _default_seed.set(seed):
        yield
