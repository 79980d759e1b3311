"""`opweld plugins`."""

import dataclasses
import json
import textwrap

from opweld_tools.cli.flags import Json, SessionFlags, with_flags
from opweld_tools.cli.terminal import escape_text

LINE_WIDTH = 110


@with_flags
def command(session_flags: SessionFlags, as_json: Json = False) -> None:
    """List the installed plugins, with their passes, kernels and state, and the order of the passes."""
    from opweld.tooling import list_pass_sets, list_plugins

    listings = list_plugins(session_flags.create_options())
    order = sorted((index, item.stages[name], name) for item in listings for name, index in item.positions.items())
    stages = {stage: [name for _, other, name in order if other == stage] for _, stage, _ in order}
    if as_json:
        plugins = list(map(dataclasses.asdict, listings))
        print(json.dumps({"plugins": plugins, "order": stages, "pass_sets": list_pass_sets()}))
        return
    for item in listings:
        print(escape_text(f"{item.name} {item.version} [{item.state}]  {item.summary}"))
        _print_field("problem", item.problem)
        _print_field("operators", ", ".join(item.operators))
        for heading, parts in (("passes", item.passes), ("kernels", item.kernels)):
            _print_field(
                heading,
                ", ".join(
                    name if is_enabled or item.state not in ("on", "partial") else f"{name} (off)"
                    for name, is_enabled in parts.items()
                ),
            )
    if broken_names := [item.name for item in listings if item.state == "broken"]:
        print(f"\nA session that uses a broken plugin fails. Disable: {escape_text(', '.join(broken_names))}")
    print("\nOrder of passes, by stage")
    for stage, names in stages.items():
        _print_field(stage, ", ".join(names))
    print(f"\nPass sets: {', '.join(list_pass_sets())}")


def _print_field(heading: str, text: str) -> None:
    for index, line in enumerate(textwrap.wrap(escape_text(text), LINE_WIDTH - 15, break_on_hyphens=False)):
        print(f"    {'' if index else heading:11}{line}")
