"""Runs the commands and the plugin of docs/tutorial-real-model.md on DeBERTa's relative position scores."""

import json
import re
import shlex
from pathlib import Path

import numpy as np
import onnx

PAGE = (Path(__file__).parents[2] / "docs/tutorial-real-model.md").read_text(encoding="utf-8")
MODEL = """<ir_version: 10, opset_import: ["": 18]>
g (int64[batch, tokens] input_ids) => (y)
<int64 zero = {0}, int64 one = {1}, int64 span = {256}, int64 max_index = {511}, int64[1] last = {-1}> {
    queries = Gather(embeddings, input_ids)
    shape = Shape(input_ids)  length = Gather(shape, one)  positions = Range(zero, length, one)
    column = Unsqueeze(positions, last)  distances = Sub(column, positions)
    shifted = Add(distances, span)  clipped = Clip(shifted, zero, max_index)
    batch_size = Shape<end = 1>(input_ids)  lengths = Shape(clipped)  target = Concat<axis = 0>(batch_size, lengths)
    indices = Expand(clipped, target)
    counts = Shape<end = 1>(queries)  ones = Constant<value_ints = [1, 1]>()  repeats = Concat<axis = 0>(counts, ones)
    tiled = Tile(position_keys, repeats)  keys = Transpose<perm = [0, 2, 1]>(tiled)
    scores = MatMul(queries, keys)
    y = GatherElements<axis = -1>(scores, indices)
}"""


def test_tutorial_leads_from_suggest_to_ablate(run_opweld, install_plugin, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    model, rng = onnx.parser.parse_model(MODEL), np.random.default_rng(0)
    for name, shape in ("embeddings", (30, 24)), ("position_keys", (1, 512, 24)):
        model.graph.initializer.append(onnx.numpy_helper.from_array(rng.random(shape, np.float32), name))
    onnx.save(model, "deberta.onnx")
    suggest, verify, ablate = map(shlex.split, re.findall(r"^opweld (.*)", PAGE, re.MULTILINE))

    output = run_opweld(*suggest, "--top", 100, "--runs", 1)[1]
    assert re.search(r"^@opweld.rule\(.*op.GatherElements\(op.FusedMatMul\(", output, re.MULTILINE), output

    install_plugin("gathered-columns", re.findall(r"^```python\n(.*?)^```", PAGE, re.DOTALL | re.MULTILINE)[1])
    assert run_opweld(*verify)[0] == 0
    (record,) = json.loads(run_opweld(*ablate, "--rounds", 8, "--json")[1])["models"]
    assert (record["rewrites"], record["max_difference"] < 1e-5) == (1, True)
    profile = json.loads(run_opweld("bench", "deberta.onnx", "--profile", "--runs", 1, "--json")[1])["profile"]
    assert [step["flops"] for step in profile["steps"] if step["flops"]] == [2 * 64 * 24 * 127]
    assert profile["runs"] == 1
