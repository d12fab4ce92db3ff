"""With no kernel compiled, a small call is interpreted, and gives the very same numbers."""

import math
import os
import subprocess
import sys
from pathlib import Path

import numpy as np

from optworkers._jit import first_call
from optworkers.projection import Tree, operators, project
from optworkers.projection.projector import Projector
from tests.projection.cases import two_districts, weighted_call


def results():
    for seed in range(18):
        random = np.random.default_rng(seed)
        options = [{}, {"method": "joint"}, {"group_columns": True}][seed % 3]
        weights = [None, "proportional", "given"][seed // 6]
        call = weighted_call(random, 1 + seed % 2 * 8, options, seed % 4 == 0, seed < 3, weights)
        call.y[1:2, 0] = np.nan
        projected = call.project(on_infeasible="nan")
        upstream = random.normal(size=projected.allocation.shape)
        yield from (projected.allocation, projected.distance, projected.jacobian())
        yield from (*projected.vjp(upstream), *projected.vjp_bounds(upstream))
    tree, y = Tree(two_districts(equals=9)), random.poisson(3, (11, 4)).astype(np.float32)
    yield project(y, tree, round=True).allocation
    text = operators.to_text(Projector(tree, "joint", False, False))
    limits = np.tile([9.0, 1, 2, 3, 4, 3, 7, 10], (11, 1))
    result, codes = operators.solve(y.astype(float), limits, text, False)
    yield result
    yield operators.push_forward(codes, y.astype(float), limits, limits[:, 1:], text)


def test_interpreted_results_are_the_compiled_ones(tmp_path):
    paths = {"NUMBA_CACHE_DIR": str(tmp_path), "PYTHONPATH": str(Path(__file__).parents[2])}
    words = [sys.executable, "-P", "-W", "error", __file__, tmp_path / "results.npz"]
    ended = subprocess.run(words, env=os.environ | paths, capture_output=True, check=False)
    assert (ended.returncode, ended.stderr.decode()) == (0, "")  # no notice of compiling
    with np.load(tmp_path / "results.npz") as interpreted:
        for found, expected in zip(interpreted.values(), results(), strict=True):
            np.testing.assert_array_equal(found, expected, strict=True)


if __name__ == "__main__":
    first_call.LOOP_PATIENCE = math.inf
    sys.executable = "/no/python/to/compile/with"
    np.savez(sys.argv[1], *results())
