"""Finds and seeds a model's random operators."""

import random

import onnx

from opweld.ir.graph import Graph
from opweld.ir.operators import schema_of
from opweld.session.report import Report

SEED_LIMIT = 2**24  # a node's seed is a float32, which represents integers up to this exactly


def seed_nodes(graph: Graph, seeds: random.Random) -> None:
    for node in graph.nodes():
        if "seed" not in node.attrs and (attribute := _find_seed_attribute(node.op)):
            seed = seeds.randrange(SEED_LIMIT)
            node.attrs["seed"] = seed if attribute.type == onnx.defs.OpSchema.AttrType.INT else float(seed)
        for body in node.list_bodies():
            seed_nodes(body, seeds)


def has_random_operators(report: Report) -> bool:
    return any(_find_seed_attribute(step.op) for step in report.steps)


def _find_seed_attribute(op: str) -> onnx.defs.OpSchema.Attribute | None:
    schema = schema_of(op)
    return schema.attributes.get("seed") if schema else None
