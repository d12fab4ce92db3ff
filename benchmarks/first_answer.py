"""A script's first run on an empty kernel cache, beside its later runs.

    python -m benchmarks.first_answer

Times are wall time for the whole script: imports, fitting the model, and the call.
"""

import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import suppress

import psutil

from benchmarks.measure import duration, print_table, ratio, wall_timed

TARGET = 2.0  # the first run over a later one
WINE = """
from sklearn import datasets, ensemble, linear_model, neural_network, pipeline, preprocessing, svm
from optworkers.counterfactual import explain

X, y = datasets.load_wine(return_X_y=True, as_frame=True)
model = pipeline.make_pipeline(preprocessing.StandardScaler(), {estimator}).fit(X, {labels})
found = explain(model, X[:{rows}], target={{"class": 1}}, features={{"ranges_from": X}}).table()
print(found["status"].to_pylist(), [f"{{cost:.4g}}" for cost in found["cost"].to_pylist()])
"""
PROJECTION = """
from optworkers.projection import Tree, project

stores = [{"name": name, "min": 0, "max": 60} for name in "abc"]
tree = Tree.from_dict({"name": "all", "equals": 100, "children": stores})
print(project([[70, 30, 20]], tree).allocation.tolist())
"""
SCRIPTS = {
    "The README's example": WINE.format(
        estimator="ensemble.GradientBoostingClassifier(random_state=0)", labels="y", rows=2
    ),
    "Five rows of an MLP of 16 units": WINE.format(
        estimator="neural_network.MLPClassifier((16,), random_state=0, max_iter=1000)",
        labels="(y == 1) * 1",
        rows=5,
    ),
    "Five rows of a logistic model": WINE.format(
        estimator="linear_model.LogisticRegression()", labels="(y == 1) * 1", rows=5
    ),
    "Five rows of an SVM, through `predict`": WINE.format(
        estimator="svm.SVC()", labels="(y == 1) * 1", rows=5
    ),
    "`project`": PROJECTION,
}


def run(script: str, cache: str) -> tuple[float, bytes]:
    command, env = [sys.executable, "-c", script], os.environ | {"NUMBA_CACHE_DIR": cache}
    return wall_timed(subprocess.check_output, command, env=env, stderr=subprocess.DEVNULL)


def wait_for_compilers(cache: str) -> None:
    for process in psutil.process_iter():
        with suppress(psutil.Error):
            while process.environ().get("NUMBA_CACHE_DIR") == cache:
                time.sleep(0.1)


def lines() -> Iterator[list[object]]:
    for name, script in SCRIPTS.items():
        with tempfile.TemporaryDirectory() as cache:
            first, interpreted = run(script, cache)
            behind, _ = wall_timed(wait_for_compilers, cache)
            later, compiled = min(run(script, cache) for _ in range(3))
        assert interpreted == compiled, (name, interpreted, compiled)
        met = "yes" if first <= TARGET * later else "no"
        yield [name, duration(first), duration(later), ratio(first / later), met, f"{behind:.0f} s"]


if __name__ == "__main__":
    header = ["Script", "First", "Later", "Ratio", "Within 2x", "Compiling goes on for"]
    print_table("The first answer", header, lines())
