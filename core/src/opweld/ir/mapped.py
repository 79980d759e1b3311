"""Constants that lie in a mapping of the model's file."""

import mmap

import numpy as np

from opweld.ir.graph import Array, Node


class FileMapping(mmap.mmap):
    """A mapping of a model's file. A session retains it, so an address in it denotes the same data in each compile."""


def is_mapped(array: Array) -> bool:
    return isinstance(_find_mapping(array), FileMapping)


def release_pages(array: Array) -> None:
    """Release the resident pages of a file-backed constant. It remains readable."""
    if mapping := _find_mapping(array):
        mapping.madvise(mmap.MADV_DONTNEED)


def copy_mapped_constants(node: Node) -> bool:
    """Detach a node's constants from the model's file, which may be overwritten. Returns whether any were in it."""
    mapped = [value for value in node.operands if _find_mapping(value.constant)]
    for value in mapped:
        value.constant = value.known_constant().copy()
    attrs = {name: attr.copy() for name, attr in node.attrs.items() if _find_mapping(attr)}
    node.attrs.update(attrs)
    return bool(mapped or attrs)


def _find_mapping(item: object) -> mmap.mmap | None:
    while isinstance(item, np.ndarray):
        item = item.base
    return item.obj if isinstance(item, memoryview) and isinstance(item.obj, mmap.mmap) else None
