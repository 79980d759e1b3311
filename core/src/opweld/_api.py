"""The public names of the package, which imports this module when one of them is first used."""

from typing import TYPE_CHECKING

from opweld.errors import (
    Decline,
    InputError,
    ModelError,
    OptionError,
    OpweldError,
    PluginError,
    RunError,
    SlowModelWarning,
    UnsupportedError,
    is_cpu_refusal,
    require,
    require_cpu,
)
from opweld.ir import dims
from opweld.ir.builder import Builder
from opweld.ir.graph import Array, Graph, Node, Value
from opweld.ir.mapped import release_pages
from opweld.ir.operators import OPSET, Operator, Rows, like_first_input, schema_of
from opweld.ir.protos import node_proto
from opweld.ir.shapes.rules import ELEMENTWISE, REDUCTIONS
from opweld.ir.types import type_proto
from opweld.options import ExecutionMode, ExecutionOrder, GraphOptimizationLevel, RunOptions, SessionOptions
from opweld.plugins.hooks import hookimpl
from opweld.plugins.kernels import Implementation, Kernel, Recipe, Schedule, Step, kernel
from opweld.plugins.pass_sets import PassSet
from opweld.plugins.priorities import Priority
from opweld.rewrite import post_ops
from opweld.rewrite.context import Context
from opweld.rewrite.passes import Pass
from opweld.rewrite.patterns import Pattern, PatternBuilder
from opweld.rewrite.post_ops import PostOp
from opweld.rewrite.rounding import has_round_numbers
from opweld.rewrite.rules import Rule, rule
from opweld.session.binding import IOBinding, OrtValue
from opweld.session.inference import InferenceSession
from opweld.session.metadata import ModelMetadata
from opweld.session.providers import (
    disable_telemetry_events,
    get_all_providers,
    get_available_providers,
    get_device,
    set_default_logger_severity,
    set_default_logger_verbosity,
)
from opweld.session.report import Report
from opweld.session.seeding import set_seed
from opweld.session.signature import NodeArg

if TYPE_CHECKING:  # plugins do not need it, and the package imports it separately
    from opweld.session.optimizing import optimize

__all__ = [
    "ELEMENTWISE",
    "OPSET",
    "REDUCTIONS",
    "Array",
    "Builder",
    "Context",
    "Decline",
    "ExecutionMode",
    "ExecutionOrder",
    "Graph",
    "GraphOptimizationLevel",
    "IOBinding",
    "Implementation",
    "InferenceSession",
    "InputError",
    "Kernel",
    "ModelError",
    "ModelMetadata",
    "Node",
    "NodeArg",
    "Operator",
    "OptionError",
    "OpweldError",
    "OrtValue",
    "Pass",
    "PassSet",
    "Pattern",
    "PatternBuilder",
    "PluginError",
    "PostOp",
    "Priority",
    "Recipe",
    "Report",
    "Rows",
    "Rule",
    "RunError",
    "RunOptions",
    "Schedule",
    "SessionOptions",
    "SlowModelWarning",
    "Step",
    "UnsupportedError",
    "Value",
    "dims",
    "disable_telemetry_events",
    "get_all_providers",
    "get_available_providers",
    "get_device",
    "has_round_numbers",
    "hookimpl",
    "is_cpu_refusal",
    "kernel",
    "like_first_input",
    "node_proto",
    "optimize",
    "post_ops",
    "release_pages",
    "require",
    "require_cpu",
    "rule",
    "schema_of",
    "set_default_logger_severity",
    "set_default_logger_verbosity",
    "set_seed",
    "type_proto",
]  # fmt: skip
