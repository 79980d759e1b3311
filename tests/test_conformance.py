"""ONNX's backend suite, through opweld.backend."""

import copy
import random
import re
import warnings

import numpy as np
import onnx
import pytest
from fuzz import declare_inputs
from onnx.backend.test.case.model import collect_testcases
from onnx.backend.test.loader import load_model_tests
from onnx.backend.test.runner import Runner

import opweld
import opweld.backend

with warnings.catch_warnings(action="ignore"):  # the cases compute their expected outputs as they load
    CASES = {case.name: case for case in load_model_tests(kind="node")}
    MODELS = [case for case in collect_testcases() if case.kind == "simple" and "gradient" not in case.name]

UNSUPPORTED = {"test_scan_sum": "Scan needs opset 9"}


def is_random(case):
    return case.name.startswith(("test_bernoulli", "test_training_dropout")) and "zero_ratio" not in case.name


def to_numpy(value):
    return onnx.numpy_helper.to_array(value) if isinstance(value, onnx.TensorProto) else value


def assert_same(actual, expected, case):
    if isinstance(expected, list | tuple):
        assert isinstance(actual, list | tuple)
        for item, expected_item in zip(actual, expected, strict=True):
            assert_same(item, expected_item, case)
    else:
        Runner.assert_similar_outputs([to_numpy(expected)], [actual], case.rtol, case.atol)


def can_redeclare_inputs(case):
    if re.search("small_log_probability.*expanded", case.name):  # only the fused form is this exact; it needs the rank
        return False
    return all(item.type.HasField("tensor_type") for item in case.model.graph.input)


DETERMINISTIC = [name for name, case in CASES.items() if not is_random(case) and name not in UNSUPPORTED]
# An expanded case decomposes its operator into others, whose kernels have their own cases.
PARAMETERS = {name: pytest.param(name, marks=[pytest.mark.no_rerun] * ("expanded" in name)) for name in DETERMINISTIC}


@pytest.mark.parametrize("name", PARAMETERS.values())
def test_node(name):
    case = CASES[name]
    prepared = opweld.backend.prepare(case.model)
    for inputs, expected in case.data_sets:
        assert_same(prepared.run([to_numpy(value) for value in inputs]), expected, case)


@pytest.mark.parametrize("name", [PARAMETERS[name] for name in DETERMINISTIC if can_redeclare_inputs(CASES[name])])
def test_node_with_constants_and_unknown_sizes(name, seed=""):
    """Redeclared inputs select other kernels and rewrites. Shape nodes expose the inferred output shapes."""
    case = CASES[name]
    model, (inputs, expected) = copy.copy(case.model), case.data_sets[0]
    feeds = {item.name: np.asarray(to_numpy(value)) for item, value in zip(model.graph.input, inputs, strict=True)}
    declare_inputs(random.Random(name + seed), model.graph, feeds)
    shapes = []
    for output, value in zip(case.model.graph.output, expected, strict=True):
        if output.type.HasField("tensor_type"):
            model.graph.node.append(onnx.helper.make_node("Shape", [output.name], [f"shape of {output.name}"]))
            model.graph.output.add(name=f"shape of {output.name}")
            shapes.append(np.array(to_numpy(value).shape, np.int64))
    assert_same(opweld.backend.run_model(model, feeds), [*expected, *shapes], case)


@pytest.mark.parametrize("name", [name for name, case in CASES.items() if is_random(case)])
def test_random_node_dtype_and_shape(name):
    ((inputs, expected),) = CASES[name].data_sets
    outputs = opweld.backend.run_model(CASES[name].model, inputs)
    assert [(item.dtype, item.shape) for item in outputs] == [(item.dtype, item.shape) for item in expected]


@pytest.mark.parametrize("name", UNSUPPORTED)
def test_unsupported_node_raises(name):
    with pytest.raises(opweld.UnsupportedError, match=UNSUPPORTED[name]):
        opweld.backend.prepare(CASES[name].model)


@pytest.mark.no_rerun
@pytest.mark.parametrize("name", [name for name in DETERMINISTIC if "expanded" not in name])
def test_node_with_reference_kernels(name):
    case, options = CASES[name], opweld.SessionOptions(pass_set="none", disabled_passes=["standard-ops"])
    inputs, expected = case.data_sets[0]
    assert_same(opweld.backend.prepare(case.model, options=options).run([*map(to_numpy, inputs)]), expected, case)


@pytest.mark.parametrize("case", MODELS, ids=lambda case: case.name)
def test_simple_model(case):
    for inputs, expected in case.data_sets:
        assert_same(opweld.backend.run_model(case.model, inputs), expected, case)


def test_run_node_at_an_older_opset():
    node = onnx.helper.make_node("Clip", ["x"], ["y"], min=0.0, max=1.0)
    outputs = opweld.backend.run_node(node, [np.float32([-1, 0.5, 2])], opset_version=10)
    assert outputs["y"].tolist() == [0, 0.5, 1]


def test_invalid_device_and_input_count_raise():
    assert opweld.backend.supports_device("CPU")
    with pytest.raises(opweld.OptionError, match="CUDA"):
        opweld.backend.prepare(CASES["test_add"].model, "CUDA")
    with pytest.raises(opweld.InputError, match="has 1 values; expected one for each of"):
        opweld.backend.run_model(CASES["test_add"].model, np.zeros(3))
