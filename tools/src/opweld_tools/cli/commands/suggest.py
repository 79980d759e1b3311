"""`opweld suggest`."""

import dataclasses
import json
from typing import TYPE_CHECKING, Annotated

import typer

from opweld_tools.cli.flags import InputFlags, Json, SessionFlags, with_flags
from opweld_tools.cli.model_sets import Models, map_models
from opweld_tools.cli.terminal import escape_text, print_table

if TYPE_CHECKING:
    from opweld_tools.suggestions import Suggestion


@with_flags
def command(
    models: Models,
    input_flags: InputFlags,
    session_flags: SessionFlags,
    top: Annotated[int, typer.Option(min=1, metavar="N", help="How many sequences to show.")] = 10,
    seconds: Annotated[float, typer.Option(min=0, metavar="S", help="How long to profile each model.")] = 1.0,
    runs: Annotated[int | None, typer.Option(min=1, metavar="N", help="Profile this many runs instead.")] = None,
    as_json: Json = False,
) -> None:
    """Rank the sequences of steps that a fusion would speed up, and print their patterns."""
    from opweld.tooling import check_options
    from opweld_tools.suggestions import find_occurrences, rank_suggestions

    options = session_flags.create_options()
    check_options(options)
    results, errors = map_models(
        models, input_flags, lambda model, feeds: find_occurrences(model, feeds, options, seconds, runs)
    )
    suggestions = rank_suggestions({model: occurrences for model, (_, occurrences) in results.items()}, top)
    if as_json:
        document = {
            "models": [{"model": model, "ms": total * 1e3} for model, (total, _) in results.items()],
            "errors": errors,
            "suggestions": [dataclasses.asdict(item) for item in suggestions],
        }
        print(json.dumps(document, indent=1))
    elif suggestions:
        print("Savings are estimates of the passes over memory and the step overheads that a fusion removes.")
        for rank, item in enumerate(suggestions, 1):
            _print_suggestion(rank, item)
    elif results:
        print("No sequence of steps can be fused.")
    if not results:
        raise typer.Exit(1)


def _print_suggestion(rank: int, suggestion: Suggestion) -> None:
    print(f"\n{rank}. {escape_text(' > '.join(suggestion.steps))}")
    rows = [
        [
            item.model,
            item.node,
            item.shapes,
            str(item.count),
            f"{item.steps_ms:.3f}",
            f"{item.saving_ms:.3f}",
            f"{item.saving_fraction:.1%}",
        ]
        for item in suggestion.models
    ]
    print_table(["model", "example node", "shapes", "count", "steps ms", "saving ms", "of model"], rows, 3)
    arguments = {"stage": suggestion.stage, "after": suggestion.after, "before": suggestion.before}
    keywords = ", ".join(f"{name}={json.dumps(value)}" for name, value in arguments.items() if value)
    print(f"@opweld.rule({suggestion.pattern})")
    print(f'opweld.Pass("my_fusion", [my_rule], {keywords})')
