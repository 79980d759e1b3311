"""Concurrent requests that run as a batch give the results that they give alone."""

import os
import random
import signal
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import onnx
import pytest
from resource_limits import run_python

import opweld
from opweld.testing import parse

CALLER_COUNT, VOCABULARY_SIZE, WIDTH, HIDDEN_WIDTH = 12, 50, 320, 1024
NAN_TOKEN = 7
RNG = np.random.default_rng(0)


def make_weights(*shape):
    return RNG.standard_normal(shape, np.float32) / np.float32(np.sqrt(shape[0]))


CONSTANTS = {
    "Table": np.where(np.arange(VOCABULARY_SIZE)[:, None] == NAN_TOKEN, np.nan, make_weights(VOCABULARY_SIZE, WIDTH)),
    "Query": make_weights(WIDTH, WIDTH),
    "Key": make_weights(WIDTH, WIDTH),
    "Up": make_weights(WIDTH, HIDDEN_WIDTH),
    "Gate": make_weights(WIDTH, HIDDEN_WIDTH),
    "Down": make_weights(HIDDEN_WIDTH, WIDTH),
    "Bias": make_weights(WIDTH),
    "UpInt8": RNG.integers(-127, 128, (WIDTH, 4 * HIDDEN_WIDTH), np.int8),
    "UpInt4": RNG.integers(0, 256, (8 * HIDDEN_WIDTH, WIDTH // 32, 16), np.uint8),
    "Scales": abs(make_weights(8 * HIDDEN_WIDTH, WIDTH // 32)),
    "Scale": np.float32(0.01),
    "LastAxis": np.array([-1]),
}
SIGNATURE = "(int64[batch,length] ids, int64[1] index, bool flag) => (float[] y)"
GATED_MLP = "u = MatMul(h, Up) g = MatMul(h, Gate) r = Relu(g) m = Mul(r, u) d = MatMul(m, Down)"
MODELS = {
    "transformer": f"""q = MatMul(x, Query) k = MatMul(x, Key) t = Transpose<perm=[0,2,1]>(k) s = MatMul(q, t)
        p = Softmax(s) h = MatMul(p, x) {GATED_MLP} b = Add(d, Bias) z = Add(b, h)""",
    "row_operands": f"""h = Relu(x) {GATED_MLP} mean = ReduceMean(x, LastAxis) a = Mul(d, mean)
        e = MatMul(a, Query) first = Gather<axis=1>(x, index) z = Add(e, first)""",
    "branches": f"""h = MatMul(x, Query) z = If(flag) <then_branch = a () => (float[] d) {{ {GATED_MLP} }},
        else_branch = b () => (float[] e) {{ k = MatMul(h, Key) e = Tanh(k) }}>""",
    "dynamic_int8": """q, scale, zero = DynamicQuantizeLinear(x) i = MatMulInteger(q, UpInt8, zero) f = Cast<to=1>(i)
        s = Mul(scale, Scale) z = Mul(f, s)""",
    "int4": f"""z = com.microsoft.MatMulNBits<K={WIDTH}, N={8 * HIDDEN_WIDTH}, bits=4, block_size=32, accuracy_level=4>(
        x, UpInt4, Scales)""",
}


def create_session(nodes, **settings):
    """`index` selects a token after the layers, so an invalid one fails in the middle of a batch."""
    text = f"{SIGNATURE} {{ x = Gather(Table, ids) {nodes} token = Gather<axis=1>(z, index) y = Sub(z, token) }}"
    model = onnx.parser.parse_model(f'<ir_version: 10, opset_import: ["": 20, "com.microsoft": 1]> g {text}')
    model.graph.initializer.extend(
        onnx.numpy_helper.from_array(np.asarray(array), name) for name, array in CONSTANTS.items() if name in text
    )
    return opweld.InferenceSession(model, opweld.SessionOptions(**settings))


def make_request(seed):
    """One in ten each is long, has a NaN, or has an invalid index."""
    rng = np.random.default_rng(seed)
    shape = (3, 41) if seed % 10 == 0 else (rng.integers(1, 3), rng.integers(1, 12))
    ids = rng.integers(NAN_TOKEN + 1, VOCABULARY_SIZE, shape)
    if seed % 10 == 1:
        ids[0, -1] = NAN_TOKEN
    return {"ids": ids, "index": np.array([99 if seed % 10 == 2 else 0]), "flag": np.array(seed % 3 > 0)}


def run_or_get_error(session, feeds, run_options=None):
    try:
        return session.run(None, feeds, run_options)[0]
    except opweld.RunError as error:
        return str(error)


def assert_same_result(actual, expected):
    if isinstance(expected, str):
        assert actual == expected
    else:
        tolerance = 1e-5 * max(np.nanmax(abs(expected), initial=0), 1)
        np.testing.assert_allclose(actual, expected, rtol=0, atol=tolerance, strict=True)


def count_merged_requests(session):
    return session._default_program.count_merged_requests()


@pytest.fixture(autouse=True)
def restrict_to_two_cpus():
    """Requests are batched only if the callers outnumber the cores."""
    cpus = os.sched_getaffinity(0)
    os.sched_setaffinity(0, sorted(cpus)[:2])
    yield
    os.sched_setaffinity(0, cpus)


def run_concurrently_until_merged(session, run_request, min_merged_count=50):
    with ThreadPoolExecutor(CALLER_COUNT) as executor:
        for _ in range(200):
            list(executor.map(run_request, range(60)))
            if count_merged_requests(session) >= min_merged_count:
                return
    pytest.fail(f"only {count_merged_requests(session)} requests were merged")


@pytest.mark.parametrize(
    ("name", "settings"),
    [*((name, {}) for name in MODELS), *(("transformer", {"precision": name}) for name in ("bf16", "int16", "int8"))],
    ids=str,
)
def test_batched_results_equal_those_of_each_request_alone(name, settings):
    session = create_session(MODELS[name], **settings)
    expected = [run_or_get_error(session, make_request(seed)) for seed in range(60)]
    assert isinstance(expected[2], str)
    assert count_merged_requests(session) == 0
    run_concurrently_until_merged(
        session, lambda seed: assert_same_result(run_or_get_error(session, make_request(seed)), expected[seed])
    )


def test_bindings_are_batched():
    session = create_session(MODELS["transformer"])
    expected = [session.run(None, make_request(10 * seed + 3))[0] for seed in range(60)]

    def run_bound_request(seed):
        binding, output = session.io_binding(), opweld.OrtValue.ortvalue_from_numpy(np.empty_like(expected[seed]))
        for name, array in make_request(10 * seed + 3).items():
            binding.bind_cpu_input(name, array)
        binding.bind_ortvalue_output("y", output)
        session.run_with_iobinding(binding)
        assert_same_result(output.numpy(), expected[seed])

    run_concurrently_until_merged(session, run_bound_request)


def test_asynchronous_requests_are_batched():
    session, finished, results = create_session(MODELS["transformer"]), threading.Semaphore(0), {}

    def store_result(outputs, seed, error):
        results[seed] = error or outputs[0]
        finished.release()

    requests = [make_request(10 * seed + 3) for seed in range(200)]
    for _ in range(50):
        for seed, feeds in enumerate(requests):
            session.run_async(None, feeds, store_result, seed)
        assert all(finished.acquire(timeout=120) for _ in requests)
        if count_merged_requests(session):
            break
    assert count_merged_requests(session)
    for seed, feeds in enumerate(requests):
        assert_same_result(results[seed], session.run(None, feeds)[0])


def test_disabled_batching_merges_nothing_and_keeps_every_bit():
    session = create_session(MODELS["transformer"], enable_batching=False)
    expected = [run_or_get_error(session, make_request(seed)) for seed in range(60)]
    with ThreadPoolExecutor(CALLER_COUNT) as executor:
        actual = list(executor.map(lambda seed: run_or_get_error(session, make_request(seed % 60)), range(240)))
    np.testing.assert_equal(actual, expected * 4)
    assert count_merged_requests(session) == 0


def test_unbounded_requests_do_not_block_short_ones():
    """More endless loops than cores begin after a row-wise step, and end only when the short requests are done."""
    text = f"""(float[n,{WIDTH}] x, int64 trip_count, float[{WIDTH},{HIDDEN_WIDTH}] Up) => (float[] y) {{
        u = MatMul(x, Up) y = Loop(trip_count, , u) <body = b (int64 i, bool c, float[] a) => (bool d, float[] n) {{
        d = Identity(c) n = Neg(a) }}> }}"""
    session, run_options = opweld.InferenceSession(parse(text).model), opweld.RunOptions()
    short_request = {"x": make_weights(3, WIDTH), "trip_count": np.array(2)}
    (expected,) = session.run(None, short_request)
    with ThreadPoolExecutor(CALLER_COUNT) as executor:
        endless_request = short_request | {"trip_count": np.array(2**62)}
        endless = [executor.submit(run_or_get_error, session, endless_request, run_options) for _ in range(3)]
        try:
            for actual in executor.map(lambda _: session.run(None, short_request)[0], range(100), timeout=120):
                assert_same_result(actual, expected)
        finally:
            run_options.terminate = True
        assert all("terminate" in future.result() for future in endless)


def run_stress_test():
    os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:2])
    session = create_session(MODELS["transformer"])
    requests = [make_request(seed) for seed in range(100)]
    expected = [run_or_get_error(session, feeds) for feeds in requests]
    shared_options = [opweld.RunOptions()]

    def check_request(seed):
        index, action = random.Random(seed).randrange(len(requests)), seed % 20
        if action == 0:  # terminates the requests that are running with the shared options
            terminated, shared_options[0] = shared_options[0], opweld.RunOptions()
            terminated.terminate = True
        if action == 1:
            with pytest.raises(opweld.InputError):
                session.run(None, requests[index] | {"ids": np.ones(3, np.int64)})
        run_options = shared_options[0] if action >= 15 else None
        actual = run_or_get_error(session, requests[index], run_options)
        if not (run_options and run_options.terminate and isinstance(actual, str) and "terminate" in actual):
            assert_same_result(actual, expected[index])

    def check_child_process():
        if not (child_id := os.fork()):
            signal.alarm(120)
            try:
                with ThreadPoolExecutor(CALLER_COUNT) as child_executor:
                    list(child_executor.map(check_request, range(40)))
                os._exit(0)
            finally:
                os._exit(1)
        assert os.waitpid(child_id, 0)[1] == 0

    with ThreadPoolExecutor(CALLER_COUNT) as executor:
        futures = [executor.submit(check_request, seed) for seed in range(4000)]
        for seed, future in enumerate(futures):
            future.result()
            if seed % 500 == 100:
                check_child_process()
    print(count_merged_requests(session))


def test_thousands_of_requests_with_errors_terminations_and_forks():
    assert int(run_python("-c", "import test_batching; test_batching.run_stress_test()")) > 100
