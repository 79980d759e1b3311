"""`opweld bench`."""

import json
from pathlib import Path
from typing import Annotated, Any

import typer

from opweld_tools.cli.flags import InputFlags, Json, Model, SessionFlags, split_commas, with_flags
from opweld_tools.cli.profile_tables import print_profile
from opweld_tools.cli.terminal import escape_text, print_table, show_progress

METRICS = {
    "load_ms": ("load ms", "{:.0f}"),
    "first_run_ms": ("first run ms", "{:.3f}"),
    "p50_ms": ("median ms", "{:.3f}"),
    "p90_ms": ("90% ms", "{:.3f}"),
    "p99_ms": ("99% ms", "{:.3f}"),
    "runs_per_second": ("runs/s", "{:.1f}"),
    "peak_mb": ("peak MB", "{:.0f}"),
    "runs": ("runs timed", "{}"),
    "speedup": ("opweld's speed-up", "{:.2f}x"),
    "max_difference": ("largest difference", "{:.1e}"),
}


@with_flags
def command(
    model: Model,
    input_flags: InputFlags,
    session_flags: SessionFlags,
    against: Annotated[
        list[str] | None, typer.Option(metavar="ENGINES", help="Time these too: onnxruntime,openvino.")
    ] = None,
    seconds: Annotated[float, typer.Option(min=0, metavar="S", help="How long to time each engine.")] = 2.0,
    runs: Annotated[int | None, typer.Option(min=1, metavar="N", help="Time this many runs instead.")] = None,
    profile: Annotated[bool, typer.Option("--profile", help="Show the time per step instead.")] = False,
    every_step: Annotated[bool, typer.Option("--every-step", help="Profile, and list each step in order.")] = False,
    trace: Annotated[Path | None, typer.Option(metavar="FILE", help="Profile, and write a Chrome trace.")] = None,
    as_json: Json = False,
) -> None:
    """Measure load time, latency, throughput and memory, or the time per step."""
    from opweld.tooling import ModelSource, get_thread_count, open_atomically
    from opweld_tools import profiling
    from opweld_tools.cli.benchmark import check_peers, run_benchmark

    peers, options = (list(dict.fromkeys(split_commas(against or []))), session_flags.create_options())
    check_peers(peers)
    options.check()
    profile = profile or every_step or trace is not None
    engines, step_profile = {}, None
    with show_progress("Loading"):
        feeds = input_flags.load_feeds(model)
        if trace:
            ModelSource(model).check_output_path(trace)
    with show_progress("Loading") as set_label, input_flags.annotate_run_errors(feeds):
        if peers or not profile:
            engines = run_benchmark(model, feeds, options, peers, runs, seconds, set_label)
        if profile:
            set_label("Profiling")
            step_profile = profiling.profile(model, feeds, options, seconds, runs)
    if step_profile and trace:
        with open_atomically(trace) as file:
            file.write(json.dumps(step_profile.chrome_trace()).encode())
    shapes = {name: list(getattr(value, "shape", ())) for name, value in feeds.items()}
    if as_json:
        result = {"model": model, "inputs": shapes, "threads": get_thread_count(options), "engines": engines}
        result["precision"] = options.precision
        print(json.dumps(result | ({"profile": step_profile.to_dict()} if step_profile else {}), indent=1))
        return
    input_summary = ", ".join(f"{name} {shape}" for name, shape in shapes.items())
    settings = f"Threads: {get_thread_count(options)}. Precision: {options.precision}"
    settings += " (peers: f32)" if peers and options.precision != "f32" else ""
    print(escape_text(f"Inputs: {input_summary or 'none'}. {settings}."))
    if engines:
        _print_engines(engines)
    if step_profile:
        print_profile(step_profile, every_step)


def _print_engines(engines: dict[str, dict[str, Any]]) -> None:
    def format_cell(metrics: dict[str, Any], key: str) -> str:
        if key not in metrics:
            return ""
        return "mismatch" if metrics[key] is None else METRICS[key][1].format(metrics[key])

    rows = [
        [label, *(format_cell(metrics, key) for metrics in engines.values())] for key, (label, _) in METRICS.items()
    ]
    print()
    print_table(["", *engines], [row for row in rows if any(row[1:])])
