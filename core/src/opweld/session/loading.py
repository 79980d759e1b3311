"""From an opened model and a session's options to a graph."""

from opweld.errors import InputError, OptionError
from opweld.formats.model_data import ModelFiles, ModelLike
from opweld.formats.reader import read_graph
from opweld.formats.saved import EQUAL_DIMENSIONS_KEY, NOT_EMPTY_KEY, read_metadata
from opweld.formats.source import Source
from opweld.ir.graph import Graph
from opweld.options import SessionOptions
from opweld.session.compiler import Compiler
from opweld.session.variants import DEFAULT_VARIANT, Variant


def open_source(model: ModelLike, options: SessionOptions, mapped_files: ModelFiles | None = None) -> Source:
    """The model with the weights and the sizes that `options` supply."""
    return override_dimensions(Source(model, options, mapped_files), options)


def override_dimensions(source: Source, options: SessionOptions) -> Source:
    for declared in (*source.proto.graph.input, *source.proto.graph.output):
        for dim in declared.type.tensor_type.shape.dim:
            if dim.dim_param in options.free_dimensions:
                dim.dim_value = options.free_dimensions[dim.dim_param]
            elif (size := options.denoted_dimensions.get(dim.denotation.lower())) is not None:
                if dim.HasField("dim_value") and dim.dim_value not in (size, -1):
                    raise OptionError(
                        f"the options give the size {size} to the denotation {dim.denotation!r}, "
                        f"but {declared.name!r} declares the size {dim.dim_value}"
                    )
                dim.dim_value = size
    return source


def load_graph(source: Source, compiler: Compiler, variant: Variant = DEFAULT_VARIANT) -> Graph:
    names = read_metadata(source.proto).get(EQUAL_DIMENSIONS_KEY)
    if names and not variant.named_dims_match:
        raise InputError(
            f"the inputs differ in a dimension that the model gives one name ({names}). This file was optimized "
            "assuming equal sizes: load the original model, or optimize it again with different names"
        )
    if NOT_EMPTY_KEY in read_metadata(source.proto) and not variant.nonzero_sizes:
        raise InputError(
            "an input is empty, and this file was optimized for inputs that are not: load the original model"
        )
    return read_graph(
        source,
        compiler.op,
        overridden=variant.overridden,
        trust_names=variant.named_dims_match,
        trust_sizes=variant.nonzero_sizes,
    )
