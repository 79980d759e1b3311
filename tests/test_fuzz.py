"""Fuzzing with mutated files and models."""

import random
from pathlib import Path

import fuzz
import numpy as np
import onnx
import pytest
from google.protobuf.message import DecodeError
from resource_limits import run_python
from small_models import build_model

from opweld.formats import wire


def test_mutated_models_neither_crash_nor_hang():
    assert "1500 models" in run_python(Path(fuzz.__file__), 0, 1500)


def parse_and_serialize(parser, data):
    try:
        return parser(data).SerializeToString()
    except DecodeError as error:
        return str(error)


def parse_with_opweld(data):
    model, raw_tensors = wire.parse_model(memoryview(data))
    for index, raw in raw_tensors.items():
        model.graph.initializer[index].raw_data = bytes(raw)
    return model


@pytest.mark.no_rerun
def test_parser_matches_protobuf(monkeypatch, rounds=20_000):
    monkeypatch.setattr(wire, "MIN_MAPPED_BYTES", 8)
    model = build_model("(float[2] x, float[3] A, float[1] B, int64[2] C) => (float[] y) { y = Add(x, A) }")
    model.graph.initializer.append(onnx.numpy_helper.from_array(np.arange(20), "A"))
    serialized, rng, accepted_count = model.SerializeToString(), random.Random(0), 0
    for _ in range(rounds):
        data = fuzz.mutate_bytes(rng, serialized * rng.choice([1, 1, 2]))
        actual, expected = (
            parse_and_serialize(parse_with_opweld, data),
            parse_and_serialize(onnx.ModelProto.FromString, data),
        )
        if isinstance(actual, bytes):
            accepted_count += 1
            assert actual == expected, data
        else:  # protobuf also skips groups, a deprecated kind of field
            assert isinstance(expected, str) or "ONNX does not use" in actual, data
    assert rounds / 10 < accepted_count < rounds
