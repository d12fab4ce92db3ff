"""Runs every benchmark, or the named ones, and prints their tables as Markdown.

    python -m benchmarks [NAME ...]

Each runs in a process of its own, and also alone as `python -m benchmarks.NAME`.
"""

import subprocess
import sys

NAMES = (
    "counterfactual",
    "counterfactual_black_box",
    "counterfactual_deployed",
    "counterfactual_matrix",
    "counterfactual_models",
    "counterfactual_networks",
    "counterfactual_prices",
    "counterfactual_relations",
    "counterfactual_retraining",
    "training",
    "counterfactual_trees",
    "counterfactual_rules",
    "projection",
    "projection_grid",
    "anomaly",
    "anomaly_quality",
    "anomaly_constants",
    "anomaly_time",
    "first_answer",
    "interfaces",
    "tables",
    "encodings",
    "engine",
)

if unknown := set(sys.argv[1:]) - set(NAMES):
    sys.exit(f"There is no benchmark {min(unknown)}. Choose from: {', '.join(NAMES)}.")
failed = []
for name in sys.argv[1:] or NAMES:
    print(f"\n## {name}", flush=True)
    if subprocess.call([sys.executable, "-m", f"benchmarks.{name}"]):
        failed.append(name)
sys.exit(f"Failed: {', '.join(failed)}." if failed else 0)
