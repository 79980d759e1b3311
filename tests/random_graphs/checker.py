"""Checks each output of a sample against the accuracy contract.

An element passes if its distance from the float64 reference is within that of some perturbed reference run, in which
every node adds its maximum allowed error. An output that ONNX leaves undefined is exempt, and counted.
"""

import copy
import itertools
import warnings

import numpy as np
import oracle
from onnx import helper

import opweld
from random_graphs.reference import Reference
from random_graphs.reference.rounding import INJECTED_FRACTION

MAX_PERTURBED_RUNS = 400  # the runs stop once every element is within tolerance
ABSOLUTE_TOLERANCE = 1e-36  # kernels may flush values near the smallest normal float32
ILL_CONDITIONED_ERROR = 0.1  # of an output's maximum magnitude: a larger rounding error could hide a bug
MAX_EXEMPT_FRACTION = 0.01  # of the outputs


class WrongOutputError(AssertionError):
    pass


def check_sample(sample, statistics):
    """Raises if an output is wrong. `statistics` counts the comparisons, and the passes and kernels that ran."""
    model = sample.model
    reference = Reference(model.graph, model.opset_import[0].version)
    session, compared_count = None, 0
    for index, feeds in enumerate(sample.requests):
        inputs = copy.deepcopy(feeds)
        try:
            session = session or _create_session(sample)
            outputs = session.run(None, inputs)
        except opweld.RunError, opweld.ModelError:
            if _run_reference(reference, sample, feeds) and _is_accepted_by_ort(model, feeds):
                raise
            statistics["invalid requests"] += 1
            continue
        assert all(inputs[name].tobytes() == feeds[name].tobytes() for name in feeds), "an input was changed"
        if not (expected := _run_reference(reference, sample, feeds)):
            assert not _is_accepted_by_ort(model, feeds), "only the reference refuses a request"
            statistics["invalid requests"] += 1
            continue
        compared_count += 1
        kernels = " ".join(dict.fromkeys(step.kernel for step in session.explain().steps))
        runs = (_run_reference(reference, sample, feeds, seed) for seed in range(MAX_PERTURBED_RUNS))
        runs = itertools.tee(filter(None, runs), len(outputs))
        for output_index, (declared, actual, result) in enumerate(
            zip(model.graph.output, outputs, expected, strict=True)
        ):
            statistics["outputs"] += 1
            name = f"output {declared.name} in request {index}, on {kernels},"
            expected_type = helper.tensor_dtype_to_np_dtype(declared.type.tensor_type.elem_type), result.array.shape
            if (actual.dtype, actual.shape) != expected_type:
                raise WrongOutputError(f"{name} is {actual.dtype}{actual.shape}, not {expected_type}")
            if exemption := _check_output(
                name, actual, result, (run[output_index] for run in runs[output_index]), feeds, "move_rows" in kernels
            ):
                statistics["outputs exempt"] += 1
                statistics[f"outputs exempt, as {exemption}"] += 1
    if compared_count:
        report = session.explain()
        statistics["graphs compared"] += 1
        statistics.update({f"pass {item.name}" for item in report.passes if item.applied})
        statistics.update({f"kernel {step.kernel}" for step in report.steps})


def has_too_many_exemptions(statistics):
    output_count = max(statistics["outputs"], 1000)  # a smaller sample is too noisy
    return statistics["outputs exempt"] > MAX_EXEMPT_FRACTION * output_count


def _create_session(sample):
    options = opweld.SessionOptions(intra_op_num_threads=sample.threads, disabled_passes=sample.disabled)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".* would run in Python")
        return opweld.InferenceSession(sample.model.SerializeToString(), options)


def _run_reference(reference, sample, feeds, error_seed=None):
    """Returns None for an invalid request."""
    try:
        return reference.run_graph(feeds, sample.float, error_seed)
    except ValueError, IndexError:
        return None


def _is_accepted_by_ort(model, feeds):
    try:
        oracle.run_onnxruntime(model, feeds)
    except Exception:  # its exceptions have no common base class
        return False
    return True


def _compute_distance(x, y):
    """Returns |x - y|: 0 for two NaNs or equal infinities, and infinity if only one is NaN."""
    x, y = (np.asarray(item, np.float64) for item in (x, y))
    with np.errstate(invalid="ignore"):
        difference = abs(x - y)
    is_nan = np.isnan(difference)
    if not is_nan.any():
        return difference
    return np.where(is_nan, np.where((x == y) | (np.isnan(x) & np.isnan(y)), 0, np.inf), difference)


def _check_output(name, actual, result, perturbed, feeds, drops_rows):
    """Raises if `actual` is wrong. Returns the reason if it is exempt, and otherwise an empty string."""
    actual, expected = actual.ravel(), result.array.ravel()
    error = _compute_distance(actual, expected)
    indices = np.flatnonzero(error > ABSOLUTE_TOLERANCE)
    undefined, allowed = result.undefined, np.zeros(len(indices))
    large_error = ILL_CONDITIONED_ERROR * abs(expected[np.isfinite(expected)].astype(np.float64)).max(initial=1e-30)
    while indices.size and (run := next(perturbed, None)):
        undefined = undefined or run.undefined
        allowed = np.maximum(
            allowed, _compute_distance(run.array.ravel()[indices], expected[indices]) / INJECTED_FRACTION
        )
        is_wrong = error[indices] > allowed
        indices, allowed = indices[is_wrong], allowed[is_wrong]
    if not indices.size and error.max(initial=0) <= large_error:
        return ""
    # If a result is pure rounding noise, the perturbed runs give its magnitude but not its extremes.
    if not indices.size or (allowed.max() > large_error and (allowed > error[indices] / 4).all()):
        return "it is ill-conditioned"
    if undefined:
        return undefined
    has_infinity = any(np.isinf(x).any() for x in feeds.values() if x.dtype.kind == "f")
    if has_infinity and not (np.isfinite(actual[indices]) | np.isfinite(expected[indices])).any():
        return "infinity or NaN depends on the summation order"
    is_finite = all(np.isfinite(x).all() for x in feeds.values())
    if drops_rows and is_finite and np.isnan(expected[indices]).all() and np.isfinite(actual[indices]).all():
        return "a masked token's NaN is not propagated"  # see docs/limits.md; all finite elements passed
    first = indices[:3]
    raise WrongOutputError(
        f"{name} has {indices.size} wrong elements in {actual.size}, as at {first}: {actual[first]}, "
        f"not {expected[first]} within {allowed[:3]}"
    )
