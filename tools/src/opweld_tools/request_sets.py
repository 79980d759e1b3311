"""Verifies a model on many requests."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, replace
from typing import Any

from opweld import InputError, RunError
from opweld.tooling import Difference, get_worst_difference
from opweld_tools.accuracy import merge_accuracies
from opweld_tools.verification import Differences, VerificationResult, Verifier


@dataclass(frozen=True)
class RequestSetResult:
    """`result` is that of the first request that fails, which is then `last_request`, or else the worst of all."""

    result: VerificationResult
    verifier: Verifier
    request_count: int
    last_request: str


def verify_requests(
    requests: Iterable[tuple[str, Mapping[str, Any]]], create_verifier: Callable[[Mapping[str, Any]], Verifier]
) -> RequestSetResult:
    """Takes each request with its name. A request that the last Verifier cannot check gets a new one."""
    total = None
    for request_count, (name, feeds) in enumerate(requests, 1):
        try:
            if total and (result := total.verifier.check_request(feeds)):
                verifier = total.verifier
            else:
                verifier = create_verifier(feeds)
                result = verifier.verdict()
        except RunError as error:
            raise (RunError(f"request {name}: {error}") if name else error) from None
        if result.has_failed:
            return RequestSetResult(result, verifier, request_count, name)
        accuracy = {output: replace(item, worst_request=name) for output, item in result.accuracy.items()}
        result = replace(result, accuracy=accuracy)
        total = RequestSetResult(
            _merge_results(total.result, result) if total else result, verifier, request_count, name
        )
    if total is None:
        raise InputError("expected at least one request; got none")
    return total


def _merge_results(total: VerificationResult, other: VerificationResult) -> VerificationResult:
    """An output is inconclusive if it hides a fault in all requests, or if a difference is within rounding noise."""
    inconclusive = {name: reason for name, reason in total.inconclusive.items() if name in other.inconclusive}
    for name, reason in (*total.inconclusive.items(), *other.inconclusive.items()):
        if reason == Difference.WITHIN_NOISE_REASON:
            inconclusive[name] = reason
    accuracy = dict(total.accuracy)
    merge_accuracies(accuracy, other.accuracy)
    loss = total.loss and other.loss and _merge_differences(total.loss, other.loss)
    return VerificationResult(
        not inconclusive, _merge_differences(total.outputs, other.outputs), loss, None, inconclusive, accuracy
    )


def _merge_differences(first: Differences, second: Differences) -> Differences:
    return {
        name: replace(get_worst_difference([item, second[name]]), cosine=min(item.cosine, second[name].cosine))
        for name, item in first.items()
    }
