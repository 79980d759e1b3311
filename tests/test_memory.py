"""The memory that outputs retain, the release of idle pool memory, and behaviour under memory limits."""

import gc
import resource
import sys
import time

import numpy as np
import pytest
from resource_limits import SANITIZED, read_status_bytes, run_python
from small_models import build_model

import opweld
from opweld_native import _native

pytestmark = pytest.mark.skipif(SANITIZED, reason="the sanitizer holds freed memory back")

MEGABYTE = 1 << 20
EXPAND_MODEL = """(float[1] x, int64[1] n) => (float[] y) <int64 axis = {0}, int64[1] last = {-1}>
    { e = Expand(x, n) c = CumSum(e, axis) y = Gather(c, last) }"""


def run_with_megabytes(session, megabytes):
    count = max(1, megabytes * MEGABYTE // 4)
    return session.run(None, {"x": np.float32([0]), "n": np.array([count])})


@pytest.fixture
def get_rss_growth():
    """Returns the growth of the resident set since the test began, in megabytes."""
    opweld.InferenceSession(build_model(EXPAND_MODEL))
    gc.collect()
    before = read_status_bytes("VmRSS")
    return lambda: (read_status_bytes("VmRSS") - before) // MEGABYTE


@pytest.mark.parametrize("rows", [1, 30])
def test_output_view_does_not_retain_its_parent(get_rss_growth, rows):
    text = f"""(float[t,768] x) => (float[] y) <int64[1] first = {{0}}, int64[1] end = {{{rows}}}>
        {{ h = Softmax(x) y = Slice(h, first, end) }}"""
    session, feeds = opweld.InferenceSession(build_model(text)), {"x": np.zeros((512, 768), np.float32)}
    outputs = [session.run(None, feeds)[0] for _ in range(100)]
    assert get_rss_growth() < 30
    np.testing.assert_allclose(outputs, 1 / 768, 1e-6)


def test_memory_is_released_with_the_session(get_rss_growth):
    session = opweld.InferenceSession(build_model(EXPAND_MODEL))
    run_with_megabytes(session, 100)
    assert get_rss_growth() >= 90
    del session
    gc.collect()
    assert get_rss_growth() < 20


@pytest.mark.parametrize(
    "next_action", [lambda session: run_with_megabytes(session, 0), lambda _: time.sleep(0.2)], ids=["busy", "idle"]
)
def test_memory_is_released_after_a_spike(get_rss_growth, next_action):
    session = opweld.InferenceSession(build_model(EXPAND_MODEL))
    run_with_megabytes(session, 150)
    for _ in range(50):
        if get_rss_growth() >= 90:
            next_action(session)
    assert get_rss_growth() < 90


def run_growing_requests_under_a_limit():
    session = opweld.InferenceSession(build_model(EXPAND_MODEL))
    before = read_status_bytes("VmRSS")
    _native.set_memory_limit(300 * MEGABYTE)
    for megabytes in (60, 100, 145):  # each is larger than the free range that the previous one left
        run_with_megabytes(session, megabytes)
        assert read_status_bytes("VmRSS") - before < 310 * MEGABYTE


def test_idle_memory_counts_against_the_limit():
    """In a new process, since the scratch memory of other tests' worker threads counts against the limit too."""
    run_python("-c", "import test_memory; test_memory.run_growing_requests_under_a_limit()")


def test_load_prefaults_memory_for_the_first_request():
    text = "(float[n,1,1000] x, float[6000,1] w) => (float[] y) { u = Mul(x, w) s = Softmax(u) y = ReduceMax(s) }"
    session = opweld.InferenceSession(build_model(text))
    feeds = {"x": np.ones((1, 1, 1000), np.float32), "w": np.ones((6000, 1), np.float32)}
    before = read_status_bytes("VmRSS")
    session.run(None, feeds)
    assert read_status_bytes("VmRSS") - before < 12 * MEGABYTE  # of the 23 that u takes


# Each model's output has 4096 bytes for each element of x.
ROW_MODELS = {
    "native kernel": "(int64[n] x) => (float[] y) <int64[1] axes = {1}, int64[2] shape = {1, 1024}> "
    "{ f = Cast<to=1>(x) u = Unsqueeze(f, axes) y = Expand(u, shape) }",
    "C kernel": f"(int64[n] x) => (float[] y) {{ y = ai.onnx.ml.OneHotEncoder<cats_int64s={[*range(1024)]}>(x) }}",
    "Python kernel": """(int64[n] x) => (float[] y) <int64[1] axes = {1}> { u = Unsqueeze(x, axes)
        y = TfIdfVectorizer<mode="TF", min_gram_length=1, max_gram_length=1, max_skip_count=0, ngram_counts=[0],
        ngram_indexes=[1023], pool_int64s=[1]>(u) }""",
}


def run_under_rlimit(limit_name, status_field):
    """Runs in a process of its own, with 130 MB to spare."""
    sessions = [opweld.InferenceSession(build_model(text)) for text in ROW_MODELS.values()]

    def run_request(session, megabytes):
        return session.run(None, {"x": np.ones(megabytes * 256, np.int64)})[0]

    expected = [run_request(session, 1).sum() for session in sessions]
    limit = getattr(resource, limit_name)
    resource.setrlimit(limit, (read_status_bytes(status_field) + 130 * MEGABYTE, resource.getrlimit(limit)[1]))
    retained = []
    for session, total in zip(sessions, expected, strict=True):
        with pytest.raises(opweld.RunError, match="out of memory"):
            run_request(session, 400)
        for megabytes in 70, 100:  # neither fits beside the idle memory that the previous request left
            assert run_request(session, megabytes).sum() == total * megabytes
            retained.append(run_request(sessions[0], 1))  # pins a part of that memory
    assert all(output.sum() == expected[0] for output in retained)


@pytest.mark.parametrize(("limit_name", "status_field"), [("RLIMIT_AS", "VmSize"), ("RLIMIT_DATA", "VmData")])
def test_outputs_that_fit_an_rlimit_are_allocated_and_others_raise_run_error(limit_name, status_field):
    run_python(__file__, limit_name, status_field)


if __name__ == "__main__":
    run_under_rlimit(*sys.argv[1:])
