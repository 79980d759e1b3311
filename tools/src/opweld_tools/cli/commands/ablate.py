"""`opweld ablate`."""

import dataclasses
import json
from typing import TYPE_CHECKING, Annotated, Any

import typer

from opweld_tools.cli.flags import InputFlags, Json, SessionFlags, with_flags
from opweld_tools.cli.model_sets import Models, map_models
from opweld_tools.cli.terminal import escape_text, print_table

if TYPE_CHECKING:
    from opweld_tools.ablation import Ablation

HEADINGS = ["model", "result", "rewrites", "kernel steps", "without ms", "with ms", "speed-up", "99% interval"]


@with_flags
def command(
    plugin: Annotated[str, typer.Argument(metavar="PLUGIN", help="A name that `opweld plugins` lists.")],
    models: Models,
    input_flags: InputFlags,
    session_flags: SessionFlags,
    seconds: Annotated[float, typer.Option(min=0, metavar="S", help="How long to time each model.")] = 4.0,
    rounds: Annotated[int | None, typer.Option(min=8, metavar="N", help="Time this many rounds instead.")] = None,
    as_json: Json = False,
) -> None:
    """Time models with and without a plugin. The exit status is 1 if it slows one."""
    from opweld.tooling import check_options
    from opweld_tools.ablation import ablate_plugin, check_plugin

    options = session_flags.create_options()
    check_plugin(plugin, options)
    check_options(options)
    results, errors = map_models(
        models, input_flags, lambda model, feeds: ablate_plugin(plugin, model, feeds, options, seconds, rounds)
    )
    slowed_models = [model for model, item in results.items() if item.result == "slower"]
    if as_json:
        records = [_create_record(model, item) for model, item in results.items()]
        print(json.dumps({"plugin": plugin, "models": records, "errors": errors}, indent=1))
    elif results:
        print_table([*HEADINGS, "largest difference"], [_format_row(*pair) for pair in results.items()], 2)
        for model in slowed_models:
            print(escape_text(f"{plugin} makes {model} {1 / results[model].timing.speedup:.2f} times slower."))
    if slowed_models or not results:
        raise typer.Exit(1)


def _create_record(model: str, ablation: Ablation) -> dict[str, Any]:
    fields = dataclasses.asdict(ablation)
    timing = fields.pop("timing")
    return {"model": model, "result": ablation.result, **fields, **timing}


def _format_row(model: str, ablation: Ablation) -> list[str]:
    timing = ablation.timing
    return [
        model,
        ablation.result,
        str(ablation.rewrites),
        str(ablation.kernel_steps),
        f"{timing.without_ms:.3f}",
        f"{timing.with_ms:.3f}",
        f"{timing.speedup:.2f}x",
        f"{timing.speedup_low:.2f} to {timing.speedup_high:.2f}",
        "mismatch" if ablation.max_difference is None else f"{ablation.max_difference:.1e}",
    ]
