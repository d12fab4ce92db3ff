"""How well raw mode ranks anomalies, beside scikit-learn's IsolationForest."""

import tempfile
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from sklearn import datasets
from sklearn.ensemble import IsolationForest
from sklearn.metrics import average_precision_score, roc_auc_score

import optworkers
from benchmarks.measure import SHARED_DATA, print_table
from optworkers.anomaly.job import AnomalyJob

RANDOM = np.random.default_rng(0)


def our_scores(values, labels=None):
    columns = {f"x{number}": column for number, column in enumerate(values.T)}
    label = {} if labels is None else {"label": "label"}
    with tempfile.TemporaryDirectory() as name:
        path = Path(name, "rows.parquet")
        pq.write_table(pa.table(columns | dict.fromkeys(label, labels)), path)
        job = AnomalyJob(input=path, values="raw", **label)
        return optworkers.run(job, Path(name, "run"), workers=0).table()["score"].to_numpy()


def figures(values, truth):
    """ROC AUC and average precision without labels; then average precision with some."""
    forest = -IsolationForest(random_state=0).fit(values).score_samples(values)
    both = (our_scores(values), forest)
    found = [
        metric(truth, each) for metric in (roc_auc_score, average_precision_score) for each in both
    ]
    half = RANDOM.random(len(truth)) < 0.5
    ten = np.isin(np.arange(len(truth)), RANDOM.permutation(np.flatnonzero(truth & half))[:10])
    for known in (half, ten):
        scores = our_scores(values, np.where(known, truth, np.nan))
        found.append(average_precision_score(truth[~half], scores[~half]))
    return found


def sample_sets():
    folder = SHARED_DATA / "anomaly"
    for line in (folder / "isolation_forest.csv").read_text().split()[1:]:
        table = pq.read_table(folder / f"{(name := line.split(',')[0])}.parquet")
        values = np.column_stack(table.drop_columns("label").columns).astype(float)
        yield name, values, table["label"].to_numpy() == 1


def thinned(values, is_anomaly, share):
    keep = ~is_anomaly | (RANDOM.random(len(values)) < share)
    return values[keep], is_anomaly[keep]


def other_sets():
    values, classes = datasets.load_breast_cancer(return_X_y=True)
    yield "breast cancer", *thinned(values, classes == 0, 0.15)
    values, classes = datasets.load_wine(return_X_y=True)
    yield "wine, third cultivar", *thinned(values, classes == 2, 0.3)
    values, classes = datasets.load_digits(return_X_y=True)
    yield "digits, sevens", *thinned(values, classes == 7, 0.3)
    truth = np.arange(4000) < 120
    related = RANDOM.normal(size=(4000, 4)).repeat(4, axis=1) + RANDOM.normal(0, 0.15, (4000, 16))
    broken, shifted = related.copy(), related.copy()
    broken[np.flatnonzero(truth), RANDOM.integers(16, size=120)] = RANDOM.normal(size=120)
    shifted[truth, :4] += 3
    yield "correlated, one cell swapped", broken, truth
    yield "correlated, a group shifted", shifted, truth


def rows(sets, targets=None):
    table = []
    for name, values, truth in sets:
        table.append(figures(values, truth))
        yield name, *(f"{figure:.3f}" for figure in table[-1])
    yield "**Mean**", *(f"**{figure:.3f}**" for figure in np.mean(table, axis=0))
    if targets:
        yield "Target", *targets


def main():
    header = ["Set", "ROC AUC", "IsolationForest", "Average precision", "IsolationForest"]
    header += ["Other half, given labels on one", "Other half, given ten anomalies"]
    if SHARED_DATA.is_dir():
        targets = ("0.92", "", "0.56", "", "0.70", "0.65")
        print_table("Anomaly quality: ten ADBench sets", header, rows(sample_sets(), targets))
    else:
        print("The sample data is absent, so the ADBench sets are skipped.")
    print_table("Anomaly quality: other sets", header, rows(other_sets()))


if __name__ == "__main__":
    main()
