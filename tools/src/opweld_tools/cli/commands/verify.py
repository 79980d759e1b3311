"""`opweld verify`."""

import dataclasses
import json
import math
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from opweld_tools import DEFAULT_TOP_K
from opweld_tools.cli.flags import InputFlags, Json, Model, SessionFlags, TopK, with_flags
from opweld_tools.cli.terminal import escape_text, print_table, show_progress

if TYPE_CHECKING:
    from opweld_tools.accuracy import Accuracy
    from opweld_tools.verification import Differences, VerificationResult, Verifier

INCONCLUSIVE = 3  # the exit status; 2 is that of a usage error


@with_flags
def command(
    model: Model,
    input_flags: InputFlags,
    session_flags: SessionFlags,
    requests: Annotated[
        list[Path] | None,
        typer.Argument(
            metavar="[REQUEST]...", help="Input files or directories of them. Each file or JSON line is a request."
        ),
    ] = None,
    tolerance: Annotated[
        float | None,
        typer.Option(min=0, metavar="X", help="The largest error, as a fraction of an output's largest value."),
    ] = None,
    min_cosine: Annotated[
        float | None, typer.Option(min=-1, max=1, metavar="X", help="Fail if an output has a lower cosine.")
    ] = None,
    min_row_cosine: Annotated[
        float | None, typer.Option(min=-1, max=1, metavar="X", help="Fail if any row has a lower cosine.")
    ] = None,
    top_k: TopK = DEFAULT_TOP_K,
    all_positions: Annotated[bool, typer.Option("--all-positions", help="Count masked positions too.")] = False,
    against: Annotated[
        str, typer.Option(metavar="NAME", help="unoptimized, or onnxruntime, which also checks the unfused kernels.")
    ] = "unoptimized",
    as_json: Json = False,
) -> None:
    """Compare the optimized run with the unoptimized one, and find the cause of a difference."""
    from opweld.tooling import ModelSource
    from opweld_tools.feeds import create_verification_feeds, iter_requests
    from opweld_tools.request_sets import verify_requests
    from opweld_tools.verification import Verifier

    def create_verifier(feeds: Mapping[str, Any]) -> Verifier:
        return Verifier(model, feeds, session_flags.create_options(), tolerance, against, top_k, not all_positions)

    if requests and input_flags.shape:
        raise typer.BadParameter(f"expected either request files or --shape; got both, with {input_flags.shape}")
    files, generated = input_flags.inputs or [], dict[str, str]()
    with show_progress("Verifying"):
        if requests:
            total = verify_requests(iter_requests(requests, files, ModelSource(model)), create_verifier)
        else:
            feeds, generated = create_verification_feeds(model, files, input_flags.shape or [], input_flags.seed)
            with input_flags.annotate_run_errors(feeds):
                total = verify_requests([("", feeds)], create_verifier)
    result = total.result
    failed_names = _list_inaccurate_outputs(result, min_cosine, min_row_cosine)
    status = 1 if result.has_failed or failed_names else INCONCLUSIVE if result.inconclusive else 0
    if as_json:
        document = {
            "ok": not status,
            "outputs": _to_json(result.outputs),
            "loss": result.loss and _to_json(result.loss),
            "accuracy": {name: item.to_dict() for name, item in result.accuracy.items()},
            "requests": total.request_count,
            "failed_request": total.last_request if requests and result.has_failed else None,
            "culprit": result.culprit and dataclasses.asdict(result.culprit),
            "inconclusive": result.inconclusive,
            "made_up": generated,
        }
        print(json.dumps(document))
        raise typer.Exit(status)
    print_generated_inputs(generated)
    if requests:
        heading = f"Request {total.last_request}" if result.has_failed else f"Over {total.request_count} request(s)"
        print(escape_text(f"{heading}:"))
    if not (result.culprit and result.culprit.claim):  # differences could implicate a plugin that relied on the claim
        _print_differences(result.outputs, {} if result.loss else result.accuracy, top_k)
        print()
    reference = "ONNX Runtime's" if against == "onnxruntime" else "the unoptimized one"
    print(*map(escape_text, _format_conclusion(total.verifier, result, reference)), sep="\n")
    if result.loss:
        loss_flags = SessionFlags(precision=session_flags.precision, skip_padding=session_flags.skip_padding)
        print(f"\nLoss with {' '.join(loss_flags.format_arguments())}:")
        _print_differences(result.loss, result.accuracy, top_k)
    if failed_names and not result.has_failed:
        print(escape_text(f"Too far from the reference: {', '.join(failed_names)}"))
    raise typer.Exit(status)


def _list_inaccurate_outputs(
    result: VerificationResult, min_cosine: float | None, min_row_cosine: float | None
) -> list[str]:
    def is_below(cosine: float | None, limit: float | None) -> bool:
        return cosine is not None and limit is not None and cosine < limit

    row_cosines = {name: item.min_row_cosine for name, item in result.accuracy.items()}
    return [
        name
        for name, item in (result.loss or result.outputs).items()
        if item.mismatch or is_below(item.cosine, min_cosine) or is_below(row_cosines.get(name), min_row_cosine)
    ]


def print_generated_inputs(generated: Mapping[str, str], write: Callable[[str], None] = print) -> None:
    """Inputs with the same description, such as a decoder's caches, share a line."""
    groups: dict[str, list[str]] = {}
    for name, description in generated.items():
        groups.setdefault(description, []).append(name)
    if groups:
        write("Made-up inputs (give your own with --input):")
        for description, (first, *others) in groups.items():
            write(escape_text(f"  {first}{f' and {len(others)} more' if others else ''}: {description}"))
        write("")


def _format_conclusion(verifier: Verifier, result: VerificationResult, reference: str) -> Iterator[str]:
    cause = result.culprit
    if result.agrees:
        yield f"The optimized run agrees with {reference}."
    elif result.inconclusive:
        yield "The check is inconclusive: these outputs would hide a fault."
        yield from (f"  {name}: {reason}" for name, reason in result.inconclusive.items())
        yield "Give real inputs with --input, or pass --tolerance 0 if exactly these outputs are meant."
    elif cause is None:
        yield f"The optimized run DIFFERS from {reference}, even before any fusion. No single kernel explains it."
    else:
        yield "A fused operator is WRONG." if cause.claim else f"The optimized run DIFFERS from {reference}."
        yield f"Cause: {cause}."
        yield f"To run without it, pass --disable {verifier.get_name_to_disable(cause)}"


def _print_differences(outputs: Differences, accuracies: Mapping[str, Accuracy], top_k: int) -> None:
    from opweld_tools.accuracy import format_headings, format_masked_outputs

    rows = []
    for name, item in outputs.items():
        cells = ["-"] * 3 if item.mismatch else [f"{item.max_error:.3g}", f"{item.scale:.3g}", f"{item.cosine:.7f}"]
        rows.append([name, *cells, *(accuracies[name].format_cells() if accuracies else ())])
    headings = ["output", "largest error", "largest value", "cosine", *(format_headings(top_k) if accuracies else ())]
    print_table(headings, rows)
    mismatches = {item.mismatch: name for name, item in outputs.items() if item.mismatch}
    lines = [f"{name}: {mismatch}" for mismatch, name in mismatches.items()]
    lines += format_masked_outputs(accuracies)
    name, worst = min(accuracies.items(), key=lambda item: item[1].sort_key, default=("", None))
    if worst and worst.worst_request and worst.min_row_cosine is not None:
        lines.append(f"The worst row is {name}{worst.worst_row or ''} in request {worst.worst_request}.")
    for line in lines:
        print(escape_text(line))


def _to_json(outputs: Differences) -> dict[str, Any]:
    """JSON has no infinity."""
    return {
        name: {key: getattr(item, key) for key in ("scale", "cosine", "dtype", "mismatch")}
        | {"max_error": item.max_error if math.isfinite(item.max_error) else None}
        for name, item in outputs.items()
    }
