"""The inputs of a request, read from files or generated."""

from collections.abc import Sequence
from typing import Any

from opweld import InputError
from opweld.tooling import ModelLike, ModelSource
from opweld_tools.feeds.files import iter_requests, read_feeds
from opweld_tools.feeds.samples import make_samples
from opweld_tools.feeds.shapes import choose_shapes, parse_shapes

__all__ = ["create_feeds", "create_verification_feeds", "iter_requests"]


def create_feeds(
    model: ModelLike, files: Sequence[str] = (), shapes: Sequence[str] = (), seed: int = 0
) -> dict[str, Any]:
    """`files` and `shapes` have the syntax of `--input` and `--shape`. Generated masks are all ones."""
    return _create_feeds(model, files, shapes, seed, padded=False)[0]


def create_verification_feeds(
    model: ModelLike, files: Sequence[str] = (), shapes: Sequence[str] = (), seed: int = 0
) -> tuple[dict[str, Any], dict[str, str]]:
    """Like `create_feeds`, with padded masks, which expose more faults. Also describes each generated input."""
    return _create_feeds(model, files, shapes, seed, padded=True)


def _create_feeds(
    model: ModelLike, files: Sequence[str], shapes: Sequence[str], seed: int, padded: bool
) -> tuple[dict[str, Any], dict[str, str]]:
    if files and shapes:
        raise InputError(f"expected either --input or --shape; got --input {list(files)} and --shape {list(shapes)}")
    source = ModelSource(model)
    if files:
        return source.convert_feeds(read_feeds(files, source)), {}
    graph = source.read_graph()
    inputs = [value for value in graph.inputs if not source.inputs[value.name].type.startswith("optional")]
    input_shapes = choose_shapes(graph, inputs, source, parse_shapes(shapes), padded)
    samples = make_samples(input_shapes, seed, padded)
    descriptions = {name: f"{array.dtype}{list(array.shape)}, {text}" for name, (array, text) in samples.items()}
    return source.convert_feeds({name: array for name, (array, _) in samples.items()}), descriptions
