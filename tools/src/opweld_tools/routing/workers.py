"""Passes the active routes to `spawn` and `forkserver` workers, which inherit no memory from their parent."""

import multiprocessing
from typing import Any

import opweld
from opweld_tools.routing.route import active_routes


class _RouteSnapshot:
    """Pickles as the routes that are active when a worker starts, and activates them where it is unpickled."""

    def __reduce__(self) -> tuple[Any, ...]:
        return _restore_routes, ([route.options for route in active_routes if route.is_inherited],)


def propagate_routes() -> None:
    # Each Process copies this dict from its parent. A worker unpickles it after importing __main__.
    multiprocessing.current_process()._config["opweld_routes"] = _RouteSnapshot()  # type: ignore[attr-defined]


def _restore_routes(route_options: list[opweld.SessionOptions]) -> _RouteSnapshot:
    for route in [route for route in active_routes if route.is_inherited]:
        route.undo()  # importing __main__ may have started a route that the parent has undone
    for options in route_options:
        opweld.replace_onnxruntime(options)
    return _RouteSnapshot()
