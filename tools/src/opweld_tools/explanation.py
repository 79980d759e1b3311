"""Explains a model, even one that cannot run."""

from collections.abc import Callable, Collection

from opweld import Graph, OptionError, Pass, Report, SessionOptions
from opweld.tooling import Compilation, ModelLike, format_unknown_name

LOAD, EVERY_PASS = "load", "all"


def create_report(
    model: ModelLike,
    options: SessionOptions | None = None,
    print_after: Collection[str] = (),
    write: Callable[[str], None] = print,
) -> Report:
    """Returns the model's report. A node that no kernel accepts is a step without a kernel, not an error.

    `print_after` names the passes after which the graph goes to `write`, or "load" or "all".
    """
    compilation = Compilation(model, options)

    def write_graph(name: str) -> None:
        write(f"// after {name}\n{compilation.format_graph()}\n")

    def handle_pass(item: Pass, _graph: Graph) -> None:
        if item.name in print_after or (EVERY_PASS in print_after and compilation.report.passes[-1].applied):
            write_graph(item.name)

    valid_names = [LOAD, EVERY_PASS, *compilation.pass_names]
    for name in print_after:
        if name not in valid_names:
            raise OptionError(format_unknown_name("pass", name, valid_names))
    if LOAD in print_after or EVERY_PASS in print_after:
        write_graph(LOAD)
    compilation.run_passes(handle_pass)
    compilation.describe_steps()
    return compilation.report
