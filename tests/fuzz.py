"""Mutates the models and inputs of ONNX's node suite, and runs them: `python tests/fuzz.py FIRST_SEED COUNT`.

Each must return outputs or raise an OpweldError other than PluginError. Child processes contain crashes and hangs.
"""

import collections
import faulthandler
import multiprocessing
import os
import random
import signal
import sys
import traceback
import warnings

import numpy as np
import onnx
from onnx.backend.test.loader import load_model_tests
from resource_limits import limit_resources
from small_models import CONVOLUTIONAL, ENCODER, build_model, make_images, make_tokens

import opweld

SMALL_INTEGERS = [-100, -5, -2, -1, 0, 0, 1, 2, 3, 4, 7, 13]
HUGE_INTEGERS = [2**31 - 1, -(2**31), 2**32 + 1, 2**40, 2**62, 2**63 - 1, -(2**63)]
FLOATS = [0.0, -1.0, 0.5, 1e-30, 1e30, np.inf, -np.inf, np.nan]
UNBOUNDED_OPS = ("Loop", "TfIdfVectorizer")  # an input or attribute legitimately sets their run time
DTYPES = [np.float32, np.float64, np.float16, np.int64, np.int32, np.uint8, np.int8, bool]


def load_corpus():
    """Returns (model, feeds) pairs, in groups that are sampled uniformly."""
    groups = collections.defaultdict(list)
    for case in load_model_tests(kind="node"):
        (inputs, _), graph = case.data_sets[0], case.model.graph
        tensors = all(isinstance(item, np.ndarray | np.generic) and item.size < 5000 for item in inputs)
        if tensors and len(graph.node) == 1 and graph.node[0].op_type not in UNBOUNDED_OPS:
            feeds = {item.name: np.asarray(array) for item, array in zip(graph.input, inputs, strict=True)}
            groups[graph.node[0].op_type].append((case.model, feeds))
    fused = [(build_model(ENCODER), make_tokens(2, 5)), (build_model(CONVOLUTIONAL), make_images(2, 9, 11))]
    return [groups[op] for op in sorted(groups)] + [fused] * 40


def draw_integer(rng):
    return rng.choice(SMALL_INTEGERS if rng.random() < 0.7 else HUGE_INTEGERS)


def mutate_array(rng, array):
    shape, action = list(array.shape), rng.randrange(6)
    if action == 0 and array.dtype.kind in "fiub":
        return array.astype(rng.choice(DTYPES))
    if action <= 2 and array.size and array.dtype.kind in "fiu":
        array = array.copy()
        number = rng.choice(FLOATS) if array.dtype.kind == "f" else draw_integer(rng)
        array.flat[rng.randrange(array.size)] = np.array(number).astype(array.dtype)
        return array
    if action == 3 or not shape:
        shape.insert(rng.randint(0, len(shape)), rng.choice([1, 1, 2]))
    elif action == 4:
        del shape[rng.randrange(len(shape))]
    else:
        axis = rng.randrange(len(shape))
        shape[axis] = rng.choice([0, 1, 2, shape[axis] + 1, max(shape[axis] - 1, 0), 17])
    return np.resize(array, shape) if array.size else np.full(shape, "" if array.dtype == object else 0, array.dtype)


def mutate_attribute(rng, node):
    schema_attributes = onnx.defs.get_schema(node.op_type, node.domain).attributes
    if not schema_attributes:
        return
    name = rng.choice(sorted(schema_attributes))
    attr = next((item for item in node.attribute if item.name == name), None)
    attr = attr or node.attribute.add(name=name, type=schema_attributes[name].type.value)
    if attr.type == attr.INTS:
        items = list(attr.ints) or [1] * rng.choice([1, 2, 4])
        index = rng.randrange(len(items))
        items[index : index + rng.choice([0, 1, 1, 1])] = [draw_integer(rng)] * rng.choice([0, 1, 1, 1])
        attr.ints[:] = items
    elif attr.type == attr.INT:
        attr.i = draw_integer(rng)
    elif attr.type == attr.FLOAT:
        attr.f = rng.choice(FLOATS)
    elif attr.type == attr.STRING:
        attr.s = rng.choice([b"", b"\xff", b"SAME_UPPER", b"VALID", b"linear", b"reflect", b"reverse"])


def mutate_graph(rng, graph, feeds):
    node, action = rng.choice(graph.node), rng.random()
    if action < 0.3:
        mutate_attribute(rng, node)
    elif action < 0.35 and node.input:
        node.input[rng.randrange(len(node.input))] = rng.choice(["", *feeds, *rng.choice(graph.node).output])
    elif action < 0.4:
        names = rng.choice([node.input, node.output])
        names[:] = rng.choice([names[:-1], [*names, rng.choice([*feeds, "extra"])]])
    elif action < 0.7 and graph.initializer:
        tensor = rng.choice(graph.initializer)
        array = mutate_array(rng, onnx.numpy_helper.to_array(tensor))
        tensor.CopyFrom(onnx.numpy_helper.from_array(array, tensor.name))
    elif feeds:
        name = rng.choice(sorted(feeds))
        feeds[name] = mutate_array(rng, feeds[name])


def declare_inputs(rng, graph, feeds):
    """Makes each input a constant, or declares it with a static shape, a symbolic shape or no shape."""
    del graph.input[:]
    for name, array in list(feeds.items()):
        if rng.random() < (0.6 if graph.node and name not in graph.node[0].input[:1] else 0.1):
            graph.initializer.append(onnx.numpy_helper.from_array(feeds.pop(name), name))
        else:
            shape = rng.choice([array.shape, array.shape, [f"size{size}" for size in array.shape], None])
            code = onnx.helper.np_dtype_to_tensor_dtype(array.dtype)
            graph.input.append(onnx.helper.make_tensor_value_info(name, code, shape))


def mutate_bytes(rng, data):
    data = bytearray(data)
    for _ in range(rng.randint(1, 3)):
        index = rng.randrange(len(data) + 1)
        data[index : index + rng.choice([0, 1, 1, 1, 1, 4, len(data)])] = rng.randbytes(rng.choice([0, 1, 1, 1]))
    return bytes(data)


def generate_case(seed, groups):
    rng = random.Random(seed)
    original, feeds = rng.choice(rng.choice(groups))
    model, feeds = onnx.ModelProto.FromString(original.SerializeToString()), dict(feeds)
    if rng.random() < 0.15:
        return mutate_bytes(rng, model.SerializeToString()), feeds
    for _ in range(rng.choice([1, 1, 2, 3])):
        mutate_graph(rng, model.graph, feeds)
    declare_inputs(rng, model.graph, feeds)
    if rng.random() < 0.05:
        model.opset_import[0].version = rng.randint(1, opweld.OPSET)
    return model.SerializeToString(), feeds


def run_seeds(seeds, groups, progress, failures, successes):
    faulthandler.enable()
    faulthandler.register(signal.SIGPROF, chain=True)
    for seed in seeds:
        progress.value = seed
        data, feeds = generate_case(seed, groups)
        try:
            with limit_resources():
                opweld.InferenceSession(data).run(None, feeds)
            successes.value += 1
        except Exception as error:
            if isinstance(error, opweld.PluginError) or not isinstance(error, opweld.OpweldError):
                failures.value += 1
                frame = traceback.extract_tb((error.__cause__ or error).__traceback__)[-1]
                print(f"seed {seed}: {frame.filename}:{frame.lineno}: {error!r}", flush=True)


def main(first, count):
    warnings.simplefilter("ignore")
    groups, context = load_corpus(), multiprocessing.get_context("fork")
    progress, failures, successes = (context.RawValue("q", start) for start in (first - 1, 0, 0))
    while progress.value + 1 < first + count:
        seeds = range(progress.value + 1, first + count)
        child = context.Process(target=run_seeds, args=(seeds, groups, progress, failures, successes))
        child.start()
        child.join()
        if child.exitcode:
            failures.value += 1
            ops = [node.op_type for node in onnx.load_from_string(generate_case(progress.value, groups)[0]).graph.node]
            print(f"seed {progress.value}: exit code {child.exitcode} in {ops[:3]}", flush=True)
    print(f"{count} models: {successes.value} succeeded, {failures.value} failed, the rest were rejected")
    return os.EX_SOFTWARE if failures.value else os.EX_OK


if __name__ == "__main__":
    sys.exit(main(*map(int, sys.argv[1:])))
