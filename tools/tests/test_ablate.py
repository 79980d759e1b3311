"""`opweld ablate`, on a simulated clock."""

import functools
import itertools
import json

import numpy as np
import onnx
import pytest

import opweld
from opweld_tools import ablation

MODEL = '<ir_version: 10, opset_import: ["": 20]> g (float[3, 5] x) => (y) { y = Softmax(x) }'
PLUGIN = """
@rule(lambda op, x: op.Softmax(x))
def add_offset(op, node, x):
    return None if x.producer else op.Add(op.Softmax(op.Abs(x)), 0.25)

@hookimpl
def opweld_passes():
    return [Pass("add_offset", [add_offset])]
"""


class SimulatedClock:
    seconds = 0.0

    def __call__(self):
        return self.seconds


def simulate_ablation(speedup, iter_factors, rounds=None):
    """Each run takes its nominal time multiplied by the next of `iter_factors`."""
    clock = SimulatedClock()

    def run(seconds):
        clock.seconds += seconds * next(iter_factors)

    timing = ablation.compare_latencies(lambda: run(0.02 / speedup), lambda: run(0.02), 2, rounds, clock)
    return ablation.Ablation(1, 0, timing, 0.0)


def iter_noise(seed, sigma):
    rng = np.random.default_rng(seed)
    while True:
        yield rng.lognormal(0, sigma) * (10 if rng.random() < 0.05 else 1)


@pytest.mark.parametrize(("speedup", "expected"), [(1.25, "faster"), (0.8, "slower"), (0.99, "inconclusive")])
def test_speedup_is_recovered_from_noise_with_outliers(speedup, expected):
    result = simulate_ablation(speedup, iter_noise(0, 0.05))
    assert result.result == expected
    assert result.timing.speedup_low < speedup < result.timing.speedup_high
    assert result.timing.speedup == pytest.approx(speedup, rel=0.03)


@pytest.mark.parametrize("rounds", [8, 40])
def test_false_alarm_rate_on_noise_is_below_one_percent(rounds):
    results = [simulate_ablation(1, iter_noise(seed, 0.3), rounds).result for seed in range(400)]
    assert results.count("slower") < 4


def test_drift_and_order_effects_cancel():
    drift = (1.05**index for index in itertools.count())
    assert simulate_ablation(1, drift, 20).result == "inconclusive"
    assert simulate_ablation(1, itertools.cycle([1.5, 1]), 20).result == "inconclusive"


def test_median_interval_matches_the_sign_test_table():
    intervals = [ablation.compute_median_interval(range(1, count + 1)) for count in (8, 12, 20, 100)]
    assert intervals == [(1, 8), (2, 11), (4, 17), (37, 64)]


@pytest.fixture(autouse=True)
def slow_plugin(install_plugin, tmp_path, monkeypatch):
    """Installs `offset`, and a clock on which a request takes 20 ms, or 40 ms if that plugin is enabled."""
    install_plugin("offset", PLUGIN)
    monkeypatch.chdir(tmp_path)
    onnx.save(onnx.parser.parse_model(MODEL), "model.onnx")
    onnx.save(onnx.parser.parse_model(MODEL.replace("Softmax", "RandomNormalLike")), "random.onnx")
    clock, run = SimulatedClock(), opweld.InferenceSession.run

    def run_on_simulated_clock(session, *arguments):
        clock.seconds += 0.04 if any(item.plugin == "offset" for item in session.explain().passes) else 0.02
        return run(session, *arguments)

    monkeypatch.setattr(opweld.InferenceSession, "run", run_on_simulated_clock)
    monkeypatch.setattr(ablation, "ablate_plugin", functools.partial(ablation.ablate_plugin, clock=clock))


def test_slowdown_is_flagged_and_a_failing_model_is_skipped(run_opweld):
    status, output = run_opweld("ablate", "offset", "missing.onnx", "model.onnx", "--rounds", 8)
    assert status == 1
    assert "offset makes model.onnx 2.00 times slower." in output
    assert "skipped missing.onnx" in output


def test_json_has_counts_times_and_difference(run_opweld):
    (record,) = json.loads(run_opweld("ablate", "offset", "model.onnx", "--rounds", 9, "--json")[1])["models"]
    expected = {"model": "model.onnx", "result": "slower", "rewrites": 1, "kernel_steps": 0, "max_difference": 0.25}
    expected |= {"with_ms": 40, "without_ms": 20, "speedup": 0.5, "speedup_low": 0.5, "speedup_high": 0.5, "rounds": 9}
    assert record == pytest.approx(expected)


def test_unused_plugin_is_not_flagged(run_opweld):
    status, output = run_opweld("ablate", "offset", "random.onnx", "--rounds", 8, "--json")
    (record,) = json.loads(output)["models"]
    assert (status, record["result"], record["max_difference"]) == (0, "unused", 0)


def test_unknown_or_disabled_plugin_is_an_error(run_opweld):
    assert "did you mean 'offset'" in run_opweld("ablate", "ofset", "model.onnx")[1]
    assert "'offset' is disabled" in run_opweld("ablate", "offset", "model.onnx", "--disable", "offset")[1]
