"""Reads the inputs of a tabular model from a CSV file or from JSON records."""

import csv
import io
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from opweld import NodeArg

DELIMITERS = ",;\t"


def read_csv(path: Path, inputs: Mapping[str, NodeArg]) -> dict[str | None, Any]:
    """Returns a column for each input that the header names, or else the whole table, under the key None."""
    text = path.read_text(encoding="utf-8-sig")
    delimiter = max(DELIMITERS, key=text.lstrip().partition("\n")[0].count)
    reader = csv.reader(io.StringIO(text), delimiter=delimiter, skipinitialspace=True, strict=True)
    # A row of delimiters alone is a spreadsheet's blank line.
    rows = [(reader.line_num, row) for row in reader if any(cell.strip() for cell in row)]
    if not rows:
        raise ValueError("expected at least one row; the file has none")
    first_line, header = rows[0]
    for line, row in rows:
        if len(row) != len(header):
            raise ValueError(f"line {line} has {len(row)} columns; expected {len(header)}, as in line {first_line}")
    table = [row for _, row in rows]
    if not any(row[-1] for row in table):  # each line ends in a delimiter
        table = [row[:-1] for row in table]
    names = [cell.strip() for cell in table[0]]
    contents = _select_named_columns(names, table[1:], inputs) or {None: _select_matrix(names, table, inputs)}
    if not all(contents.values()):
        raise ValueError("expected at least one row below the header; the file has none")
    return contents


def _select_named_columns(
    names: Sequence[str], rows: Sequence[list[str]], inputs: Mapping[str, NodeArg]
) -> dict[str | None, Any]:
    columns: dict[str | None, Any] = {}
    for name, declared in inputs.items():
        indices = [index for index, heading in enumerate(names) if heading == name]
        indices = indices or [index for index, heading in enumerate(names) if heading.casefold() == name.casefold()]
        if len(indices) > 1:
            raise ValueError(f"expected one column for the input {name!r}; the header has {len(indices)}")
        if indices and not any(isinstance(dim, int) and dim > 1 for dim in declared.shape[1:]):
            columns[name] = _reshape_column(_fill_missing([row[indices[0]] for row in rows], declared), declared)
    return columns


def _select_matrix(names: Sequence[str], table: list[list[str]], inputs: Mapping[str, NodeArg]) -> list[list[str]]:
    declared = next(filter(_is_numeric, inputs.values()), None)
    if declared is None:
        return table
    if _is_header(names):
        table = table[1:] if names[0] else [row[1:] for row in table[1:]]  # pandas leaves its index unnamed
    return [_fill_missing(row, declared) for row in table]


def stack_records(records: Sequence[Any], inputs: Mapping[str, NodeArg]) -> dict[str | None, Any]:
    """Each record is one sample: a nested list, or an object with a value for each input."""
    if not records:
        raise ValueError("expected at least one record; the file has none")
    if not all(isinstance(record, dict) for record in records):
        return {None: list(records)}
    names = [name for name in inputs if any(name in record for record in records)]
    if not names:
        raise ValueError(f"its records have the keys {list(records[0])}; expected {list(inputs)}")
    for number, record in enumerate(records, 1):
        if not record.keys() >= set(names):
            raise ValueError(f"record {number} has the keys {list(record)}; expected {names}")
    columns = {name: [convert_null(record[name], inputs[name]) for record in records] for name in names}
    return {name: _reshape_column(cells, inputs[name]) for name, cells in columns.items()}


def convert_null(cell: Any, declared: NodeArg) -> Any:
    """pandas writes a missing number in a record as null."""
    if cell is None and not _is_numeric(declared):
        raise ValueError(f"a record has null for the input {declared.name!r}; expected a string")
    return "NaN" if cell is None and declared.type.startswith("tensor") else cell


def _reshape_column(cells: list[Any], declared: NodeArg) -> list[Any]:
    """Converters declare a column as [N] or as [N, 1]."""
    return [[cell] if len(declared.shape) == 2 and not isinstance(cell, list) else cell for cell in cells]


def _fill_missing(cells: list[str], declared: NodeArg) -> list[str]:
    return [cell.strip() or "NaN" for cell in cells] if _is_numeric(declared) else cells


def _is_numeric(declared: NodeArg) -> bool:
    return "string" not in declared.type


def _is_header(cells: Sequence[str]) -> bool:
    """Whether no cell is a number. Refuses 0, 1, 2, ..., which is also how pandas names the columns of an array."""
    names = cells if cells[0] else cells[1:]
    if len(names) > 2 and list(names) == [str(index) for index in range(len(names))]:
        raise ValueError("its first row counts up from 0, and may be data or a header; expected column names")
    return not any(_is_number(cell) for cell in cells)


def _is_number(text: str) -> bool:
    try:
        float(text.replace(",", "."))  # a row with decimal commas is data too, and is refused as such
    except ValueError:
        return False
    return True
