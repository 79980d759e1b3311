"""`opweld explain --html`."""

from pathlib import Path

import typer

from opweld_tools.cli.flags import InputFlags, SessionFlags
from opweld_tools.cli.terminal import escape_text, show_progress


def write_html(model: str, path: Path, session_flags: SessionFlags, input_flags: InputFlags) -> None:
    from opweld import OpweldError
    from opweld_tools.page import write_page

    run_error = None
    with show_progress("Profiling"):
        try:
            write_page(model, path, session_flags.create_options(), input_flags.load_feeds(model))
        except OpweldError as error:
            if input_flags.inputs or input_flags.shape:
                raise
            # Generated inputs are invalid for some models, which still need a page.
            write_page(model, path, session_flags.create_options())
            run_error = error
    note = f", without times, since the model did not run on made-up inputs: {run_error}" if run_error else ""
    typer.echo(escape_text(f"Wrote {path}{note}"), err=True)
