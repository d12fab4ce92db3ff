"""The kernel cache, across processes."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from optworkers._jit.cache import compile_notices
from tests.services import wait_until

SCRIPT = """
from optworkers._jit.decorators import kernel

@kernel
def double(x):
    return 2 * x

print(double(21), "compiled" if double.stats.cache_misses else "loaded")
"""


@pytest.fixture
def start(tmp_path):
    def start(folder, script=SCRIPT, modules=None, **settings):
        (tmp_path / folder).mkdir()
        for name, source in ({"script": script} | (modules or {})).items():
            (tmp_path / folder / f"{name}.py").write_text(source)
        env = os.environ | {
            "PYTHONPATH": str(Path(__file__).parents[1]),
            "NUMBA_CACHE_DIR": str(tmp_path / "cache"),
            "TMPDIR": str(tmp_path),
        }
        words = [sys.executable, tmp_path / folder / "script.py"]
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
        return subprocess.Popen(words, env=env | settings, text=True, **pipes)

    return start


def test_copies_of_a_source_compile_once_even_at_the_same_time(start):
    together = [start("a"), start("b")]
    outputs, notices = zip(*(process.communicate() for process in together), strict=True)
    assert sorted(outputs) == ["42 compiled\n", "42 loaded\n"]
    assert "Compiling kernels" in "".join(notices)
    assert start("c").communicate() == ("42 loaded\n", "")
    assert start("d", SCRIPT.replace("2 * x", "3 * x")).communicate()[0] == "63 compiled\n"


def test_a_long_compile_keeps_reporting(monkeypatch, caplog):
    notices = type(compile_notices)()
    monkeypatch.setattr(notices, "pause_seconds", 0.01)
    with notices.kernel():
        with notices.kernel():
            pass
        wait_until(lambda: "1 kernel done" in caplog.text, "a notice")
    assert caplog.text.count("This happens once") == 1


def test_a_user_with_no_writable_home_still_has_a_cache(start):
    homeless = {"NUMBA_CACHE_DIR": "", "XDG_CACHE_HOME": "", "HOME": os.devnull}
    assert start("a", **homeless).communicate()[0] == "42 compiled\n"
    assert start("b", **homeless).communicate()[0] == "42 loaded\n"


PACKAGE_SCRIPT = """
import optworkers
optworkers.__path__.append(__file__.removesuffix("script.py"))
from optworkers import limits
from optworkers._jit.decorators import kernel
from optworkers.offsets import OFFSET

@kernel
def shifted(x):
    return min(x + OFFSET, limits.MOST)

print(shifted(1), "compiled" if shifted.stats.cache_misses else "loaded")
"""


def test_imported_constants_are_noticed_and_other_edits_are_not(start):
    def output(folder, offsets, limits):
        modules = {"offsets": offsets, "limits": limits}
        return start(folder, PACKAGE_SCRIPT, modules).communicate()[0]

    assert output("a", "OFFSET = 1", "MOST = 9") == "2 compiled\n"
    assert output("b", "OFFSET = 5", "MOST = 9") == "6 compiled\n"
    assert output("c", "OFFSET = 5", "MOST = 3") == "3 compiled\n"
    assert output("d", "OFFSET = 5\nUNUSED = 0", "MOST = 3") == "3 loaded\n"


def test_damaged_files_are_compiled_again(start, tmp_path):
    start("a").communicate()
    for suffix, length in (("nbi", 0), ("nbc", 100)):
        (file,) = (tmp_path / "cache").rglob(f"*.{suffix}")
        os.truncate(file, length)
        assert start(suffix).communicate()[0] == "42 compiled\n"
    assert start("b").communicate()[0] == "42 loaded\n"


FIRST_CALL = """
import numpy as np, psutil
from optworkers._jit.first_call import without_waiting
from sums import STATE, mix

state, cells = np.zeros(1, STATE)[0], np.array([200, 100], np.uint8)
result = without_waiting(lambda: mix(state, cells, np.float32([0.1]), 1))
print(result, state, cells, "compiled" if mix.signatures else "interpreted")
psutil.wait_procs(psutil.Process().children())
"""
SUMS = """
import numpy as np
from optworkers._jit.decorators import inline, kernel

STATE = np.dtype([("size", np.int64), ("seed", np.uint64)])

@inline
def twice(number):
    return number + number

@kernel
def mix(state, cells, singles, divisor):
    state.size += twice(cells[0]) - cells[1] * 5 + 1 // divisor
    state.seed = (state.seed + np.uint64(7)) * np.uint64(6364136223846793005)
    cells[1] += 200
    return float(singles[0] + 1e-9)
"""


def test_a_first_call_is_interpreted_and_the_next_finds_it_compiled(start):
    first, notices = start("a", FIRST_CALL, {"sums": SUMS}).communicate()
    assert (first.split()[-1], notices) == ("interpreted", "")
    second = first.replace("interpreted", "compiled")
    assert start("b", FIRST_CALL, {"sums": SUMS}).communicate() == (second, "")
    assert "(-99, " in first


def test_what_python_cannot_interpret_is_compiled(start):
    script = FIRST_CALL.replace("[0.1]), 1)", "[0.1]), 0)")
    assert start("a", script, {"sums": SUMS}).communicate()[0].endswith(" compiled\n")


LOOP = """
import sys
import numpy as np
from optworkers._jit import first_call
from sums import STATE, mix

sys.executable = "/no/python/to/compile/with"
first_call.LOOP_PATIENCE = 0.002
first_call.interpret_small_calls(mix)
calls = 0
while not mix.signatures:
    mix(np.zeros(1, STATE)[0], np.zeros(SIZE, np.uint8), np.float32([0.1]), 1)
    calls += 1
print(calls)
"""


@pytest.mark.parametrize("size", [2, 1_000_000])
def test_a_loop_ends_up_compiled_and_a_large_call_starts_so(start, size):
    calls, _ = start("a", LOOP.replace("SIZE", str(size)), {"sums": SUMS}).communicate()
    assert (int(calls) > 1) == (size == 2)
