"""`opweld explain`."""

import functools
import json
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Annotated

import typer

from opweld_tools.cli.commands.verify import print_generated_inputs
from opweld_tools.cli.flags import InputFlags, Json, Model, SessionFlags, split_commas, with_flags
from opweld_tools.cli.html_page import write_html
from opweld_tools.cli.terminal import escape_text


@with_flags
def command(
    model: Model,
    session_flags: SessionFlags,
    input_flags: InputFlags,
    print_after: Annotated[
        list[str] | None, typer.Option(metavar="PASS", help="Print the graph after a pass, after load, or after all.")
    ] = None,
    verify_each: Annotated[
        bool, typer.Option("--verify-each", help="Run the model after each pass, and compare with the unoptimized run.")
    ] = False,
    timings: Annotated[bool, typer.Option("--timings", help="Show how long each pass took.")] = False,
    everything: Annotated[bool, typer.Option("--all", help="List each pass, rewrite, refusal and step.")] = False,
    html: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Write a page with the graphs and the time per step.")
    ] = None,
    as_json: Json = False,
) -> None:
    """Show what fused, what nearly did, and which kernel runs each step."""
    from opweld_tools.explanation import create_report

    write = functools.partial(print, file=sys.stderr if as_json else sys.stdout)
    report = create_report(model, session_flags.create_options(), split_commas(print_after or []), write)
    if verify_each:
        _verify_each(model, session_flags, input_flags, write)
    print(json.dumps(report.to_dict()) if as_json else report.format(timings=timings, everything=everything))
    if html:
        write_html(model, html, session_flags, input_flags)


def _verify_each(
    model: str, session_flags: SessionFlags, input_flags: InputFlags, write: Callable[[str], None]
) -> None:
    from opweld import PluginError
    from opweld.tooling import get_worst_difference
    from opweld_tools.feeds import create_verification_feeds
    from opweld_tools.verification import Verifier

    feeds, generated = create_verification_feeds(
        model, input_flags.inputs or [], input_flags.shape or [], input_flags.seed
    )
    print_generated_inputs(generated, write)
    verifier = Verifier(model, feeds, session_flags.create_options())
    for item, outputs, cause in verifier.verify_each_pass():
        summary = escape_text(str(get_worst_difference(list(outputs.values()))))
        if cause:
            raise PluginError.from_plugin(cause.plugin, f"after pass {item.name!r}: {summary}; cause: {cause}")
        write(f"{'inconclusive' if verifier.find_inconclusive(outputs) else 'verified'} after {item.name}: {summary}")
    write("")
