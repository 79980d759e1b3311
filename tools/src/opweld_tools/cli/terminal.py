"""Progress and tables. Text from a model is never read as markup."""

import contextlib
from collections.abc import Callable, Iterable, Iterator, Sequence


@contextlib.contextmanager
def show_progress(label: str) -> Iterator[Callable[[str], None]]:
    """Show a spinner while the block runs, if standard error is a terminal. Yields a function that sets its label."""
    from rich.console import Console
    from rich.text import Text

    console = Console(stderr=True)
    if not console.is_terminal:
        yield lambda _: None
        return
    with console.status(Text(label), refresh_per_second=4) as status:
        yield lambda text: status.update(Text(text))


def print_table(headings: Sequence[str], rows: Iterable[Sequence[str]], text_columns: int = 1) -> None:
    """The first `text_columns` columns align left, the rest right."""
    from rich.console import Console
    from rich.table import Table
    from rich.text import Text

    table = Table(box=None, pad_edge=False)
    for index, heading in enumerate(headings):
        table.add_column(heading, justify="left" if index < text_columns else "right", overflow="fold")
    for row in rows:
        table.add_row(*(Text(escape_text(cell)) for cell in row))
    console = Console()
    if not console.is_terminal:
        console.width = 1000  # no line wrapping in a pipe
    console.print(table)


def escape_text(text: str) -> str:
    """Escapes terminal control characters."""
    return text if text.isprintable() else repr(text)[1:-1]
