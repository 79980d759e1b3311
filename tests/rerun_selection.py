"""A pytest plugin that selects the tests to rerun for another instruction set or under sanitizers.

`--record-kernels` caches the signature of each passing test: the native kernels that it built, and the native errors
that it caused. `--select-by-kernels` then deselects the tests with an empty signature, and all but one of a test
function's cases that have equal signatures. A test that the cache does not list always runs.
"""

import re
import sys
import zlib

import pytest

from opweld.session.compiler import Compiler
from opweld.testing import checks
from opweld_native import _native

CACHE_KEY = "opweld/kernel_signatures"


def pytest_addoption(parser):
    parser.addoption("--record-kernels", action="store_true", help="cache which native kernels each test uses")
    parser.addoption("--select-by-kernels", action="store_true", help="deselect the tests that add no kernel coverage")


def pytest_configure(config):
    if config.option.record_kernels:
        config.pluginmanager.register(Recorder())
    if config.option.select_by_kernels:
        checks.near_misses = lambda *_: ()  # they test the rules, which are pure Python


@pytest.hookimpl(trylast=True)
def pytest_collection_modifyitems(config, items):
    if not config.option.select_by_kernels:
        return
    signatures, last_cases = config.cache.get(CACHE_KEY, {}), {}
    for item in items:
        if signature := signatures.get(item.nodeid, item.nodeid):
            last_cases[item.nodeid.partition("[")[0], signature] = item
    selected = set(last_cases.values())
    config.hook.pytest_deselected(items=[item for item in items if item not in selected])
    items[:] = [item for item in items if item in selected]


class Recorder:
    def __init__(self):
        self.signatures, self.events = {}, set()
        sys.addaudithook(self.handle_audit_event)
        self.wrap_function(Compiler, "build_program", self.record_build)
        self.wrap_function(checks, "_check_near_miss", self.ignore_events)
        for name in [name for name in dir(_native.Plan) if name.startswith("run")]:
            self.wrap_function(_native.Plan, name, self.record_run)

    @staticmethod
    def wrap_function(owner, name, wrapper):
        function = getattr(owner, name)
        setattr(owner, name, lambda *arguments, **keywords: wrapper(function, *arguments, **keywords))

    def handle_audit_event(self, event, _arguments):
        if event in {"subprocess.Popen", "os.fork"}:
            self.events.add("process")

    def record_run(self, function, *arguments, **keywords):
        self.events.add("run")
        try:
            return function(*arguments, **keywords)
        except _native.Error as error:
            self.events.add(re.sub(r"[\d\W]+", "", str(error).rpartition("): ")[2]))
            raise

    def record_build(self, function, compiler, schedule, *arguments, **keywords):
        program = function(compiler, schedule, *arguments, **keywords)
        for step in filter(lambda step: step.native, schedule.steps):
            dtypes = [str(value.dtype) for value in (*step.node.operands[:1], step.node.output)]
            self.events.add(f"{step.node.op} {step.kernel} {step.variant} {dtypes}")
        return program

    def ignore_events(self, function, *arguments):
        events = set(self.events)
        function(*arguments)
        self.events = events

    def pytest_runtest_logstart(self):
        self.events = set()

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtest_makereport(self, item, call):
        if call.when == "call":  # a report takes its properties from a pytest-xdist worker to the main process
            item.user_properties.append((CACHE_KEY, zlib.crc32("".join(sorted(self.events)).encode())))

    def pytest_runtest_logreport(self, report):
        if report.when == "call" and report.passed:
            self.signatures[report.nodeid] = dict(report.user_properties)[CACHE_KEY]

    def pytest_sessionfinish(self, session):
        if not hasattr(session.config, "workerinput"):
            session.config.cache.set(CACHE_KEY, self.signatures)
