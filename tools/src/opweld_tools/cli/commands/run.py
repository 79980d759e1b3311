"""`opweld run`."""

from pathlib import Path
from typing import Annotated

import typer

from opweld_tools.cli.flags import InputFlags, Json, Model, SessionFlags, with_flags
from opweld_tools.cli.terminal import print_table, show_progress


@with_flags
def command(
    model: Model,
    input_flags: InputFlags,
    session_flags: SessionFlags,
    output: Annotated[
        Path | None, typer.Option("--output", "-o", metavar="FILE", help="Save the outputs as .npz, .npy or .json.")
    ] = None,
    as_json: Json = False,
) -> None:
    """Run a model once, and show or save its outputs."""
    import opweld
    from opweld_tools.cli import outputs

    with show_progress("Loading") as set_label:
        feeds = input_flags.load_feeds(model)
        session = opweld.InferenceSession(model, session_flags.create_options())
        names = [item.name for item in session.get_outputs()]
        if output:
            outputs.check_path(output, names)
        set_label("Running")
        with input_flags.annotate_run_errors(feeds):
            results = dict(zip(names, session.run(None, feeds), strict=True))
    if output:
        outputs.save_outputs(output, results)
    if as_json:
        print(outputs.to_json(results))
    else:
        print_table(
            ["output", "type", "shape", "values"], [outputs.format_summary(*item) for item in results.items()], 4
        )
