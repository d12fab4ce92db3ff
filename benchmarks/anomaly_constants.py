"""How much the quality of raw mode owes to its constants having been chosen on the ADBench sets.

Each constant is halved and doubled. Each set is then judged under the setting that does best on
all the other sets, so that it has no say in its own figure. Takes about a minute.
"""

from unittest.mock import patch

import numpy as np

from benchmarks.anomaly_quality import ranking
from benchmarks.anomaly_sets import groups
from benchmarks.measure import print_table
from optworkers.anomaly.likelihood import balancing, fitting

CONSTANTS = (
    (fitting, "TRIMMED_SHARE"),
    (balancing, "_KNEE"),
    (balancing, "_BOOST"),
    (balancing, "_TAIL_INFLUENCE"),
    (balancing, "_SATURATION"),
    (balancing, "_NEIGHBOUR_INFLUENCE"),
    (balancing, "_ALL_ROWS_INFLUENCE"),
    (balancing, "_NEIGHBOUR_SATURATION"),
)


def at_equal_weights(frame, truth):
    cells = {name: frame[name].to_numpy(float) for name in frame if frame[name].nunique() > 1}
    return ranking(truth, -fitting.fit_table_model(cells, {}).log_likelihood(cells).sum(axis=1))


def main():
    adbench = {title: sets for title, sets in groups().items() if "ADBench" in title}
    if not adbench:
        print("The sample data is absent, so this benchmark is skipped.")
        return

    def measure():
        return [at_equal_weights(*each[1:]) for sets in adbench.values() for each in sets]

    figures = {"As released": measure()}
    for module, name in CONSTANTS:
        for factor in (0.5, 2):
            with patch.object(module, name, value := factor * getattr(module, name)):
                figures[f"`{name}` = {value:g}"] = measure()
    table = np.array(list(figures.values()))  # (settings, sets, measures)
    merits = table.sum(axis=2)
    chosen = (merits.sum(axis=1, keepdims=True) - merits).argmax(axis=0)
    figures["**Chosen without the set that is judged**"] = table[chosen, np.arange(len(chosen))]

    def means(its_figures):
        by_group = np.reshape(its_figures, (len(adbench), -1, 2)).mean(axis=1)
        return [f"{auc:.3f} / {precision:.3f}" for auc, precision in by_group]

    print_table(
        "Constants: mean ROC AUC / average precision at equal weights",
        ["Setting", *adbench],
        ([setting, *means(its_figures)] for setting, its_figures in figures.items()),
    )


if __name__ == "__main__":
    main()
