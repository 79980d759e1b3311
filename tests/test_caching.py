"""The cache of compiled sessions: hits, invalidation, damaged entries and the directory."""

import logging
import os
import pickle
import queue
import re
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import onnx
import pytest
import small_models
from oracle import run_onnxruntime

import opweld
from opweld.formats import cache_entry
from opweld.plugins import discovery, installation
from opweld.session.compiler import Compiler
from opweld.testing import parse
from opweld_native import _native
from opweld_native.executor import Program

DOCUMENTED_SESSION, DOCUMENTED_PLUGIN = re.findall(
    r"^```python\n(.*?)^```", (Path(__file__).parents[1] / "docs/caching.md").read_text(), re.DOTALL | re.MULTILINE
)
LAYER = "(float[rows,160] x, float[160,144] W, float[144] Bias) => (y) { t = MatMul(x, W) y = Add(t, Bias) }"
LAYER_FEEDS = {"x": np.random.default_rng(1).normal(size=(3, 160)).astype(np.float32)}
TREE = """(float[rows,3] x) => (y) { y = ai.onnx.ml.TreeEnsembleRegressor<n_targets=1, nodes_treeids=[0,0,0],
    nodes_nodeids=[0,1,2], nodes_featureids=[2,0,0], nodes_modes=["BRANCH_LEQ","LEAF","LEAF"],
    nodes_values=[0.1,0.0,0.0], nodes_truenodeids=[1,0,0], nodes_falsenodeids=[2,0,0], target_treeids=[0,0],
    target_nodeids=[1,2], target_ids=[0,0], target_weights=[3.0,5.0]>(x) }"""
MODELS = {
    "encoder": small_models.ENCODER,
    "convolutional": small_models.CONVOLUTIONAL,
    "4-bit": """(float[rows,64] x, uint8[40,2,16] W, float[80] Scales) => (y) {
        y = com.microsoft.MatMulNBits<K=64, N=40, bits=4, block_size=32>(x, W, Scales) }""",
    "int8": "(uint8[rows,64] x, int8[64,40] W) => (y) { y = MatMulInteger(x, W) }",
    "tree": TREE,
    "lrn": "(float[n,7,3,4] x) => (y) { y = LRN<size=3>(x) }",
    "recurrent": "(float[t,2,5] x, float[1,24,5] W, float[1,24,6] R) => (y) { y = LSTM<hidden_size=6>(x, W, R) }",
    "branches": """(float[n,32] x, float[32,24] W, float[32,24] V) => (y) { s = ReduceSum<keepdims=0>(x)
        zero = Constant<value_float=0.0>() c = Less(s, zero)
        y = If(c)<then_branch = a () => (p) { p = MatMul(x, W) }, else_branch = b () => (q) { q = MatMul(x, V) }> }""",
    "constant outputs": """(float[n] x, float[40,50] Table) => (y, z, text) { y = Neg(x) z = Identity(Table)
        text = Constant<value_strings=["a", "b"]>() }""",
}


def build_model(text):
    model = onnx.parser.parse_model(
        f'<ir_version: 10, opset_import: ["": 20, "com.microsoft": 1, "ai.onnx.ml": 3]> g {text}'
    )
    return parse(model, values={"Scales": lambda rng, shape: rng.random(shape)} if "Scales" in text else {})


class CacheFixture:
    def __init__(self, directory):
        self.directory = directory
        self.compile_count = 0

    def load(self, model, *, expect_hit, **options):
        count = self.compile_count
        session = opweld.InferenceSession(model, opweld.SessionOptions(cache_directory=self.directory, **options))
        assert (self.compile_count == count) == expect_hit
        return session

    def load_twice(self, model, **options):
        self.load(model, expect_hit=False, **options)
        return self.load(model, expect_hit=True, **options)

    def list_entries(self):
        return sorted(self.directory.glob("*"))


@pytest.fixture
def cache(tmp_path, monkeypatch):
    fixture, optimize = CacheFixture(tmp_path / "cache"), Compiler.optimize

    def count_compilation(*arguments):
        fixture.compile_count += 1
        return optimize(*arguments)

    monkeypatch.setattr(Compiler, "optimize", count_compilation)
    return fixture


@pytest.fixture
def model_path(tmp_path):
    onnx.save(parse(LAYER).model, tmp_path / "model.onnx")
    return tmp_path / "model.onnx"


def assert_matches_oracle(session, model, feeds=LAYER_FEEDS):
    model = onnx.load(model) if isinstance(model, Path) else model
    for actual, expected in zip(session.run(None, feeds), run_onnxruntime(model, feeds), strict=True):
        np.testing.assert_allclose(actual, expected, rtol=1e-4, atol=1e-5, strict=True)


def create_request(name, case):
    if name == "encoder":
        return small_models.make_tokens(2, 7)
    return small_models.make_images(2, 19, 13) if name == "convolutional" else case.requests[0]


@pytest.mark.parametrize(
    ("name", "options"),
    [(name, {}) for name in MODELS] + [("encoder", {"pass_set": "onednn"}), ("encoder", {"skip_padding": True})],
)
def test_a_hit_equals_an_uncached_session(cache, name, options):
    case = build_model(MODELS[name])
    feeds = create_request(name, case)
    uncached = opweld.InferenceSession(case.model, opweld.SessionOptions(**options))
    session = cache.load_twice(case.model, **options)
    for _ in range(2):
        for actual, expected in zip(session.run(None, feeds), uncached.run(None, feeds), strict=True):
            np.testing.assert_array_equal(actual, expected, strict=True)
            actual[...] = 0  # the caller owns it
    assert str(session.explain()) == str(uncached.explain())
    assert session.explain().steps == uncached.explain().steps
    for method in "get_inputs", "get_outputs", "get_modelmeta":
        assert getattr(session, method)() == getattr(uncached, method)()


@pytest.mark.parametrize("precision", ["f32", "bf16", "int16", "int8"])
def test_a_hit_maps_the_packed_weights_of_each_precision(cache, precision):
    case = parse("(float[rows,512] x, float[512,528] W) => (y) { y = MatMul(x, W) }")
    uncached = opweld.InferenceSession(case.model, opweld.SessionOptions(precision=precision))
    session = cache.load_twice(case.model, precision=precision)
    for feeds in case.requests:
        np.testing.assert_array_equal(session.run(None, feeds), uncached.run(None, feeds), strict=True)
    if uncached.explain().steps[0].plugin != "fc-enable":  # oneDNN packs its own weights
        (entry,) = cache.list_entries()
        assert entry.stat().st_size > 512 * 528
        mappings = [line for line in Path("/proc/self/maps").read_text().splitlines() if str(entry) in line]
        assert {line.split()[1] for line in mappings} == {"r--s"}


@pytest.mark.parametrize("is_rejected", [False, True])
def test_a_hit_restores_the_decision_of_the_paired_gemm(cache, monkeypatch, is_rejected):
    monkeypatch.setattr(_native, "has_spare_adders", lambda: True)
    weights = np.random.default_rng(0).normal(size=(512, 528)).astype(np.float32)
    weights[3, 5] = np.inf if is_rejected else 1
    case = parse("(float[rows,512] x, float[512,528] W) => (y) { y = MatMul(x, W) }", values={"W": weights})
    uncached, session = opweld.InferenceSession(case.model), cache.load_twice(case.model)
    if uncached.explain().steps[0].kernel != "paired_fc":
        pytest.skip("this instruction set has no paired GEMM")
    assert (session.explain().steps[0].variant == "paired") != is_rejected
    feeds = {"x": np.random.default_rng(1).normal(size=(37, 512)).astype(np.float32)}
    np.testing.assert_array_equal(session.run(None, feeds), uncached.run(None, feeds), strict=True)


@pytest.mark.no_rerun
class TestSessionAfterHit:
    def test_a_classifier_with_dict_outputs(self, cache):
        model = build_model("""(float[n,3] x) => (y) {
            y = ai.onnx.ml.ZipMap<classlabels_int64s=[7,2,5]>(x) }""").model
        (rows,) = cache.load_twice(model).run(["y"], {"x": [[1, 2, 3]]})
        assert [list(row.items()) for row in rows] == [[(2, 2.0), (5, 3.0), (7, 1.0)]]

    def test_documented_example(self, cache, model_path, monkeypatch):
        monkeypatch.chdir(model_path.parent)
        exec(DOCUMENTED_SESSION, {})
        assert cache.compile_count == 1

    def test_nothing_is_written_by_default(self, cache, model_path, monkeypatch):
        monkeypatch.chdir(model_path.parent)
        monkeypatch.setenv("HOME", str(model_path.parent))
        opweld.InferenceSession(model_path)
        monkeypatch.setenv("OPWELD_CACHE_DIRECTORY", str(cache.directory))
        opweld.InferenceSession(model_path, opweld.SessionOptions(cache_directory=""))
        assert list(model_path.parent.iterdir()) == [model_path]
        opweld.InferenceSession(model_path)
        cache.load(model_path, expect_hit=True)

    def test_pickling_binding_async_and_profiling(self, cache, model_path, tmp_path):
        cache.load(model_path, expect_hit=False)
        session = cache.load(model_path, expect_hit=True, enable_profiling=True, profile_file_prefix=f"{tmp_path}/p")
        assert_matches_oracle(pickle.loads(pickle.dumps(session)), model_path)
        assert cache.compile_count == 1
        expected, binding, results = session.run(None, LAYER_FEEDS), session.io_binding(), queue.Queue()
        binding.bind_cpu_input("x", LAYER_FEEDS["x"])
        binding.bind_output("y")
        session.run_with_iobinding(binding)
        np.testing.assert_array_equal(binding.copy_outputs_to_cpu(), expected)
        session.run_async(None, LAYER_FEEDS, lambda outputs, *_: results.put(outputs), None)
        np.testing.assert_array_equal(results.get(timeout=60), expected)
        assert session.explain().steps[0].kernel in Path(session.end_profiling()).read_text()

    def test_routed_session(self, cache, model_path):
        import onnxruntime  # noqa: PLC0415

        with opweld.replace_onnxruntime(opweld.SessionOptions(cache_directory=cache.directory)):
            sessions = [onnxruntime.InferenceSession(model_path) for _ in range(2)]
        assert cache.compile_count == 1
        assert sessions[1].explain().steps
        assert_matches_oracle(sessions[1], model_path)

    @pytest.mark.parametrize("dims", ["b,p,4", "?,?,4"])
    def test_recompilation_happens_for_the_same_requests(self, cache, dims):
        model = parse(
            f"""(float[{dims}] past, float[b,n,4] new, int64[3] Order) => (y) {{
            x = Concat<axis=1>(past, new) s = Shape(x) t = Gather(s, Order) y = Reshape(x, t) }}""",
            values={"Order": np.array([0, 2, 1])},
        ).model
        uncached, session = opweld.InferenceSession(model), cache.load_twice(model)
        for batch, past, new in (2, 3, 5), (2, 0, 3), (0, 0, 0):
            feeds = {"past": np.ones((batch, past, 4), np.float32), "new": np.ones((batch, new, 4), np.float32)}
            assert_matches_oracle(session, model, feeds)
            uncached.run(None, feeds)
            assert session._programs.keys() == uncached._programs.keys()
        assert session._programs

    def test_the_session_outlives_the_entry_and_the_model_file(self, cache, model_path):
        model, session = onnx.load(model_path), cache.load_twice(model_path)
        cache.list_entries()[0].unlink()
        model_path.write_bytes(bytes(model_path.stat().st_size))
        assert_matches_oracle(session, model)

    def test_concurrent_writers_and_the_imports_of_a_hit(self, cache, model_path, tmp_path):
        onnx.save(build_model(TREE).model, tree_path := tmp_path / "tree.onnx")
        program = """import sys, numpy, opweld
for path, columns in zip(sys.argv[1:], (160, 3)):
    opweld.InferenceSession(path).run(None, {"x": numpy.ones((2, columns), "float32")})
    print(*sorted({name.split(".")[0] for name in sys.modules if name.startswith(("onnx", "opweld", "google"))}))"""
        command = [sys.executable, "-c", program, model_path, tree_path]
        environment = os.environ | {"OPWELD_CACHE_DIRECTORY": str(cache.directory)}
        writers = [subprocess.Popen(command, env=environment, stdout=subprocess.DEVNULL) for _ in range(2)]
        assert [writer.wait() for writer in writers] == [0, 0]
        assert len(cache.list_entries()) == 2
        output = subprocess.check_output(command, env=environment, text=True)
        assert output.splitlines() == ["opweld opweld_native", "opweld opweld_native opweld_trees"]


@pytest.mark.no_rerun
class TestKey:
    @pytest.mark.parametrize("is_external", [False, True])
    def test_weights_that_change_without_their_timestamp(self, cache, model_path, is_external):
        onnx.save(onnx.load(model_path), model_path, save_as_external_data=is_external, location="weights")
        path = model_path.with_name("weights") if is_external else model_path
        original, status = path.read_bytes(), path.stat()
        cache.load_twice(model_path)
        weights = onnx.load(model_path).graph.initializer[0].raw_data
        path.write_bytes(original.replace(weights, weights[4:] + weights[:4]))
        os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))
        assert_matches_oracle(cache.load_twice(model_path), model_path)
        path.write_bytes(original)
        assert_matches_oracle(cache.load(model_path, expect_hit=True), model_path)

    def test_missing_external_data_is_reported(self, cache, model_path):
        onnx.save(onnx.load(model_path), model_path, save_as_external_data=True, location="weights")
        cache.load_twice(model_path)
        model_path.with_name("weights").unlink()
        with pytest.raises(opweld.ModelError, match="external data 'weights'"):
            cache.load(model_path, expect_hit=False)

    def test_options_environment_seed_and_cpu(self, cache, model_path, monkeypatch, tmp_path):
        cache.load_twice(model_path)
        cache.load(model_path, expect_hit=True, enable_batching=False)
        for options in {"intra_op_num_threads": 37}, {"free_dimensions": {"rows": 3}}, {"disabled_passes": ["conv"]}:
            cache.load(model_path, expect_hit=False, **options)
        for value in 1, 2:
            session = cache.load_twice(model_path, initializers={"Bias": np.full(144, value, np.float32)})
            np.testing.assert_array_equal(session.run(None, {"x": np.zeros((1, 160), np.float32)})[0], value)
        for base in "none", "default":
            (tmp_path / "set.toml").write_text(f'extends = "{base}"')
            cache.load_twice(model_path, pass_set=tmp_path / "set.toml")
        for name, value in ("OPWELD_DISABLE", "conv"), ("ONEDNN_DEFAULT_FPMATH_MODE", "STRICT"):
            monkeypatch.setenv(name, value)
            cache.load(model_path, expect_hit=False)
        monkeypatch.setattr("opweld.session.seeding._seed", 3)
        cache.load(model_path, expect_hit=False)
        config = _native.get_hardware_config()
        monkeypatch.setattr("opweld_native._native.get_hardware_config", lambda: config | {"cpu_name": "another"})
        cache.load(model_path, expect_hit=False)

    @pytest.mark.parametrize("edited_module", ["fake_scale", "scale_settings"])
    def test_an_edited_plugin_gets_no_stale_hit(self, cache, install_plugin, tmp_path, monkeypatch, edited_module):
        model, feeds = parse("(float[n] x) => (y) { y = Neg(x) }").model, {"x": np.ones(1, np.float32)}

        def compute_output(expect_hit):
            return cache.load(model, expect_hit=expect_hit).run(None, feeds)[0].item()

        def simulate_restart():
            for name in "fake_scale", "scale_settings":
                sys.modules.pop(name, None)
            monkeypatch.setattr(installation, "START_TIME_NS", time.time_ns())

        monkeypatch.setattr(sys, "dont_write_bytecode", True)
        assert compute_output(expect_hit=False) == -1
        install_plugin("scale", SCALE_PLUGIN)
        (tmp_path / "site0/scale_settings.py").write_text("FACTOR = 2")
        simulate_restart()
        assert [compute_output(expect_hit=False), compute_output(expect_hit=True)] == [4, 4]
        time.sleep(0.02)  # past the resolution of file times
        path = tmp_path / f"site0/{edited_module}.py"
        status = path.stat()
        path.write_text(path.read_text().replace("2", "3"))
        os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))
        assert compute_output(expect_hit=False) == 4  # the old code, which must not be stored under the new key
        simulate_restart()
        assert [compute_output(expect_hit=False), compute_output(expect_hit=True)] == [6, 6]
        del sys.modules["scale_settings"]


SCALE_PLUGIN = """
from scale_settings import FACTOR

@rule(lambda op, x: op.Neg(x))
def scale(op, x):
    return op.Mul(x, np.array(2 * FACTOR, "f"))

@hookimpl
def opweld_passes():
    return [Pass("scale", [scale], "import")]
"""


def rewrite_manifest(entry, edit):
    """Keeps the checksum valid. `edit` changes the contents in place."""
    key = entry.name.partition(".")[0]
    with entry.open("rb") as file:
        contents = cache_entry.read_entry(file, key, [], Program, 1)
    edit(contents)
    entry.unlink()
    with entry.open("x+b") as file:
        cache_entry.EntryWriter(key, contents, []).write_entry(file, Program, 1)


@pytest.mark.no_rerun
class TestUnusableEntries:
    def test_damaged_and_foreign_entries_are_replaced(self, cache, model_path):
        cache.load(parse(LAYER, seed=5).model, expect_hit=False)
        foreign = cache.list_entries()[0].read_bytes()
        cache.list_entries()[0].unlink()
        cache.load(model_path, expect_hit=False)
        (entry,) = cache.list_entries()
        intact = entry.read_bytes()
        flipped = [intact[:index] + bytes([intact[index] ^ 1]) + intact[index + 1 :] for index in (65, 300, 50_000)]
        for contents in b"", intact[:40], intact[:-4096], intact + b"\0", pickle.dumps([1]), foreign, *flipped:
            entry.unlink()
            entry.write_bytes(contents)
            assert_matches_oracle(cache.load_twice(model_path), model_path)

    @pytest.mark.parametrize("fault", ["unpublished function", "child out of range", "short weights"])
    def test_contents_are_validated_even_with_a_valid_checksum(self, cache, caplog, fault):
        is_layer = fault == "short weights"
        case = (
            parse(LAYER.replace("MatMul(x, W)", "MatMul(x, V)").replace("{", "{ V = Neg(W)"))
            if is_layer
            else build_model(TREE)
        )
        cache.load(case.model, expect_hit=False)

        def edit(contents):
            record = next(item for item in contents["model"]["program"][0] if item[0] != "constant")
            if fault == "unpublished function":
                record[2:5] = "this:s", [], {}
            elif fault == "child out of range":
                record[3][1][0][1] = np.array([1000])
            else:
                record[-1] = [np.zeros(64, np.uint8)]

        rewrite_manifest(cache.list_entries()[0], edit)
        with caplog.at_level(logging.INFO, "opweld"):
            assert_matches_oracle(cache.load_twice(case.model), case.model, case.requests[0])
        assert re.search("opweld.cacheable|out of range|packed tensor", caplog.text)
        assert "this" not in sys.modules

    def test_a_python_kernel_is_cached_only_if_it_is_published(self, cache, install_plugin, tmp_path, caplog):
        case = parse("(float[n,5] x) => (y) { y = LeakyRelu<alpha=0.3>(x) }")
        install_plugin("leaky", DOCUMENTED_PLUGIN)
        with caplog.at_level(logging.INFO, "opweld"):
            assert_matches_oracle(cache.load(case.model, expect_hit=False), case.model, case.requests[0])
        assert "'my_leaky_relu'" in caplog.text and not cache.list_entries()
        with (tmp_path / "site0/fake_leaky-1.2.dist-info/entry_points.txt").open("a") as file:
            file.write("[opweld.cacheable]\nleaky_relu = fake_leaky:compute_leaky_relu\n")
        discovery.clear_entry_point_cache()
        session = cache.load_twice(case.model)
        assert session.explain().steps[0].kernel == "my_leaky_relu"
        assert_matches_oracle(session, case.model, case.requests[0])


@pytest.mark.no_rerun
class TestDirectory:
    def test_the_least_recently_used_entry_is_evicted(self, cache):
        first, second, third = (parse(LAYER, seed=seed).model for seed in range(3))
        cache.load(first, expect_hit=False, cache_max_bytes=1000)
        assert not cache.list_entries()
        cache.load(first, expect_hit=False)
        max_bytes = cache.list_entries()[0].stat().st_size * 5 // 2
        cache.load(second, expect_hit=False)
        unrelated, abandoned = cache.directory / "notes.txt", cache.directory / "ab.opweld-tmp"
        for path in unrelated, abandoned:
            path.write_bytes(bytes(max_bytes))
        for path in cache.list_entries():
            os.utime(path, (0, 0))
        cache.load(first, expect_hit=True)
        cache.load(third, expect_hit=False, cache_max_bytes=max_bytes)
        assert unrelated.exists() and not abandoned.exists() and len(cache.list_entries()) == 3
        for model, expect_hit in (first, True), (third, True), (second, False):
            cache.load(model, expect_hit=expect_hit)

    def test_a_read_only_directory(self, cache, model_path, monkeypatch):
        cache.load(model_path, expect_hit=False)
        entries, other_model = cache.list_entries(), parse(LAYER, seed=5).model

        def raise_read_only(*arguments, **keywords):
            raise OSError(30, "Read-only file system")

        with monkeypatch.context() as patch:  # permissions would not stop root
            patch.setattr(os, "access", lambda *arguments, **keywords: False)
            for name in "utime", "unlink", "makedirs":
                patch.setattr(os, name, raise_read_only)
            assert_matches_oracle(cache.load(model_path, expect_hit=True), model_path)
            assert_matches_oracle(cache.load(other_model, expect_hit=False), other_model)
        assert cache.list_entries() == entries

    def test_a_failed_write_leaves_no_file(self, cache, model_path, monkeypatch):
        def raise_disk_full(*arguments):
            raise OSError(28, "No space left on device")

        monkeypatch.setattr(cache_entry.EntryWriter, "write_entry", raise_disk_full)
        assert_matches_oracle(cache.load(model_path, expect_hit=False), model_path)
        assert not cache.list_entries()
        cache.directory = model_path / "below a file"
        assert_matches_oracle(cache.load(model_path, expect_hit=False), model_path)

    def test_invalid_settings(self, cache, model_path, monkeypatch):
        with pytest.raises(opweld.OptionError, match="cache_directory is 3, expected a path"):
            opweld.InferenceSession(model_path, opweld.SessionOptions(cache_directory=3))
        with pytest.raises(opweld.OptionError, match="cache_max_bytes is -1"):
            cache.load(model_path, expect_hit=False, cache_max_bytes=-1)
        monkeypatch.setenv("OPWELD_CACHE_MAX_BYTES", "1G")
        with pytest.raises(opweld.OptionError, match="OPWELD_CACHE_MAX_BYTES is '1G'"):
            cache.load(model_path, expect_hit=False)
