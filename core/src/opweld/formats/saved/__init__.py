"""The files that `opweld optimize` writes: see docs/optimized-files.md.

A fused node calls a function that spells it out, and that function is its meaning. So a file outlives any change
to a plugin: a node is fused again on loading only if the installed definition is still the stored one.
"""

import onnx

DOMAIN = "opweld"
FORMAT = 1
FORMAT_KEY = "opweld.format"
PLUGINS_KEY = "opweld.plugins"
ANY_SCALAR_SHAPE_KEY = "opweld.any_scalar_shape"
# Only files from earlier releases have these assumptions.
EQUAL_DIMENSIONS_KEY = "opweld.equal_dimensions"
NOT_EMPTY_KEY = "opweld.not_empty"


def read_metadata(model: onnx.ModelProto) -> dict[str, str]:
    return {entry.key: entry.value for entry in model.metadata_props}
