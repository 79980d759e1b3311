"""Each directory of the C++ includes only itself and the layers below it."""

import re
from pathlib import Path

import pytest

CPP_DIRECTORY = Path(__file__).parents[1] / "cpp"
LAYERS = ["python", "onednn", "ops", "gemm", "runtime", "ukernels"]


@pytest.mark.parametrize("layer", LAYERS)
def test_a_layer_includes_no_higher_layer(layer):
    includes = [
        (path.name, header)
        for path in (CPP_DIRECTORY / layer).rglob("*")
        if path.suffix in (".h", ".cpp")
        for header in re.findall(r'^#\s*include ["<](.+?)[">]', path.read_text(), re.MULTILINE)
    ]
    forbidden = {"..", *LAYERS[: LAYERS.index(layer)]}
    assert includes
    assert [(name, header) for name, header in includes if header.split("/")[0] in forbidden] == []
