"""Large batches, whose rows are shared among threads and whose memory is reused."""

import subprocess
import sys

import numpy as np
import pytest

from optworkers import InputError
from optworkers.projection import Tree, derivatives, project, projector

TREE = Tree.from_dict(
    {
        "name": "all",
        "children": [
            {"name": "east", "max": 9, "children": [{"name": name, "max": 5} for name in "abc"]},
            {"name": "west", "min": 2, "children": [{"name": name, "max": 7} for name in "de"]},
        ],
    }
)


def share_every_batch(monkeypatch):
    for module in (projector, derivatives):
        monkeypatch.setattr(module, "FEWEST_CELLS", 1)


@pytest.mark.parametrize("rows", [0, 1, 9, 24, 101])
@pytest.mark.parametrize("method", ["greedy", "joint"])
@pytest.mark.parametrize("by_row", [False, True])
@pytest.mark.parametrize("weights", [None, "proportional", [1, 2, 3, 4, 5]])
def test_threads_change_nothing(monkeypatch, rows, method, by_row, weights):
    random = np.random.default_rng(rows)
    y, upstream = random.normal(3, 4, (2, rows, 5))
    total = random.uniform(6, 14, rows) if by_row else 10
    y[-1:, 0] = -np.inf  # found by the last thread only
    low = random.random((rows, 5)) if by_row else None

    def both_passes():
        projected = project(y, TREE, total, method, low=low, weights=weights)
        return projected.allocation, projected.distance, *projected.vjp(upstream)

    alone = both_passes()
    share_every_batch(monkeypatch)
    for shared, expected in zip(both_passes(), alone, strict=True):
        np.testing.assert_array_equal(shared, expected)


def test_a_fault_in_any_share_names_its_row(monkeypatch):
    share_every_batch(monkeypatch)
    totals = np.where(np.arange(100) == 97, 1000, 10)
    with pytest.raises(InputError, match="row 97: the total is 1000"):
        project(np.ones((100, 5)), TREE, totals)


def test_a_forked_process_gets_threads_of_its_own():
    """As the workers of a PyTorch data loader are."""
    script = """
import os, signal
import numpy as np
from optworkers.projection import Tree, project
tree, y = Tree.from_bounds(0, [9] * 100, total=200), np.ones((5000, 100))
project(y, tree)
if not os.fork():
    signal.alarm(120)
    os._exit(int((project(y, tree).allocation != 2).any()))
assert os.wait()[1] == 0
"""
    subprocess.run([sys.executable, "-c", script], check=True)


def test_memory_is_reused_only_when_no_view_of_it_is_left():
    y = np.random.default_rng(0).normal(3, 4, (5000, 5))
    view = project(y, TREE, 10).allocation[::2].T
    address, expected = view.ctypes.data, view.copy()
    assert all(project(y, TREE, 11).allocation.ctypes.data != address for _ in range(5))
    np.testing.assert_array_equal(view, expected)
    del view
    assert project(y, TREE, 11).allocation.ctypes.data == address
