"""`opweld optimize`."""

from pathlib import Path
from typing import Annotated

import typer

from opweld_tools.cli.flags import Model, SessionFlags, with_flags
from opweld_tools.cli.terminal import escape_text, show_progress


@with_flags
def command(
    model: Model,
    session_flags: SessionFlags,
    output: Annotated[Path, typer.Option("--output", "-o", metavar="FILE", help="The ONNX file to write.")],
    external_data: Annotated[
        bool, typer.Option("--external-data", help="Put the weights in a second file, even below 2 GB.")
    ] = False,
) -> None:
    """Save a model with its fusions, as ONNX that other runtimes run too."""
    import opweld

    options = session_flags.create_options()
    options.check()
    with show_progress("Optimizing"):
        report = opweld.optimize(model, output, options, external_data=external_data)
    typer.echo(escape_text(f"Wrote {output}: {report.nodes_before} nodes became {len(report.steps)}."), err=True)
    if session_flags.skip_padding or session_flags.precision != "f32":
        typer.echo("The file does not hold --skip-padding or --precision: give them when you run it.", err=True)
