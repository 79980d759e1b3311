"""The session config entries of ONNX Runtime that change results or what loads. All others only tune its runtime."""

import warnings
from collections.abc import Mapping

from opweld.errors import OptionError

EXTERNAL_DATA_DIRECTORY_KEY = "session.model_external_initializers_file_folder_path"
OUTPUT_DATA_FILE_KEY = "session.optimized_model_external_initializers_file_name"

# For each key, the only value that opweld supports and what to do instead of another.
_REQUIRED_VALUES = {
    "session.load_model_format": ("ONNX", "load the .onnx file from which the .ort file was converted"),
    "session.save_model_format": ("ONNX", "opweld writes no .ort files, so save to a .onnx file"),
    "session.gqa_value_layout": ("BNSH", "pass the value cache as [batch, heads, sequence, head size]"),
}

_NO_APPROXIMATION = "opweld computes the graph as it is written, without this approximation"
_NO_COMPILED_MODEL = "opweld writes no compiled model; use optimized_model_filepath"
_NO_EXPERT_SKIPPING = "opweld evaluates every expert that the router selects"

# For each key, the values that leave ONNX Runtime's results unchanged, and what opweld does for any value.
_IGNORED_ENTRIES = {
    "session.set_denormal_as_zero": (("0",), "opweld does not flush subnormal values in every operator"),
    "session.strict_shape_type_inference": (("0",), "opweld does not compare declared shapes with inferred ones"),
    "session.enable_quant_qdq_cleanup": (("0",), _NO_APPROXIMATION),
    "session.enable_dq_matmulnbits_fusion": (("0",), _NO_APPROXIMATION),
    "session.qdq_matmulnbits_accuracy_level": (("0", "1", "4"), _NO_APPROXIMATION),
    "optimization.enable_gelu_approximation": (("0",), _NO_APPROXIMATION),
    "optimization.enable_cast_chain_elimination": (("0",), _NO_APPROXIMATION),
    "mlas.enable_gemm_fastmath_arm64_bfloat16": (("0",), _NO_APPROXIMATION),
    "mlas.use_lut_gemm": (("0",), _NO_APPROXIMATION),
    "mlas.qnbit.force_fp32": (("0",), "opweld follows the accuracy_level of each MatMulNBits node"),
    "session.moe.offload.min_expert_weight": (("0",), _NO_EXPERT_SKIPPING),
    "session.moe.offload.tail_substitution_threshold": (("0",), _NO_EXPERT_SKIPPING),
    "session.compile_only": (("0",), _NO_COMPILED_MODEL),
    "ep.context_enable": (("0",), _NO_COMPILED_MODEL),
}


def check_config_entries(entries: Mapping[str, str]) -> None:
    for key, (expected, advice) in _REQUIRED_VALUES.items():
        if (value := entries.get(key)) and value != expected:
            raise OptionError(f"the config entry {key!r} is {value!r}, expected {expected!r}: {advice}")


def warn_about_ignored_entries(entries: Mapping[str, str]) -> None:
    for key, (neutral_values, behavior) in _IGNORED_ENTRIES.items():
        if (value := entries.get(key)) and value not in neutral_values:
            warnings.warn(f"the config entry {key}={value} has no effect: {behavior}", stacklevel=3)
