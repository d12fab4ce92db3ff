"""Damages boosters' files at random, and loads each. A crash ends this process, so run it alone.

python -m tests.counterfactual.model.damage SEED COUNT [FORMAT ...]
"""

import faulthandler
import random
import re
import struct
import sys
import warnings
from collections import Counter

import numpy as np
import pandas as pd

from optworkers.counterfactual import load_model
from optworkers.counterfactual.models.fitted.boosters import booster_file
from optworkers.errors import InputError

ODD = [0, 1, 2, 3, 5, -1, -2, -7, 100, 70_000, 300_000_000, 2**31 - 1, -(2**31), 2**32, 2**63 - 1]
ODD_TEXT = [
    *map(str, ODD),
    "",
    "nan",
    "NaN",
    "1e999",
    "0.5",
    "[]",
    "null",
    "true",
    '"x"',
    "1 1",
    "1,1",
]
RNG = np.random.default_rng(0)
TABLE = pd.DataFrame({"a": RNG.normal(size=200), "b": pd.Categorical(RNG.choice(list("xyz"), 200))})
GRADES = np.digitize(TABLE.a + (TABLE.b == "y"), [0, 1])


def xgboost_files(form):
    from xgboost import XGBClassifier

    small = {"n_estimators": 2, "max_depth": 2, "n_jobs": 1, "enable_categorical": True}
    for table, labels, options in [
        (TABLE, GRADES, {}),
        (TABLE, GRADES > 0, {"booster": "dart", "num_parallel_tree": 2}),
        (TABLE[["a"]], GRADES, {"multi_strategy": "multi_output_tree"}),
        (TABLE[["a"]], GRADES, {"booster": "gblinear"}),
    ]:
        yield XGBClassifier(**small, **options).fit(table, labels).get_booster().save_raw(form)


def lightgbm_files():
    from lightgbm import LGBMClassifier

    small = {
        "n_estimators": 2,
        "num_leaves": 4,
        "n_jobs": 1,
        "verbose": -1,
        "min_data_per_group": 5,
    }
    for labels, options in (GRADES, {}), (GRADES > 0, {}), (GRADES > 0, {"linear_tree": True}):
        text = LGBMClassifier(**small, **options).fit(TABLE, labels * 1).booster_.model_to_string()
        yield re.sub(r"\n\[(?!categorical_feature).*", "", text).encode()


def catboost_files():
    from catboost import CatBoostClassifier

    small = {"iterations": 3, "depth": 2, "verbose": False, "allow_writing_files": False}
    for options in {}, {"grow_policy": "Lossguide"}:
        fitted = CatBoostClassifier(**small, **options).fit(TABLE[["a"]], GRADES)
        for key in set(fitted.get_metadata()) - {"class_params"}:
            del fitted.get_metadata()[key]
        yield booster_file(fitted)[0]


FILES = {
    "json": lambda: xgboost_files("json"),
    "ubj": lambda: xgboost_files("ubj"),
    "txt": lightgbm_files,
    "cbm": catboost_files,
}


def damaged(content, is_text, chance):
    start = chance.randrange(len(content))
    end, new = start + 1, bytes([chance.randrange(256)])
    if (kind := chance.random()) < 0.1:
        end, new = chance.choice([len(content), start + chance.randrange(200)]), b""
    elif kind < 0.85 and is_text:
        start, end = chance.choice([x.span() for x in re.finditer(rb"-?\d[\d.eE+-]*", content)])
        new = chance.choice(ODD_TEXT).encode()
    elif kind < 0.6:
        end, new = start + 4, struct.pack(chance.choice("<>") + "I", chance.choice(ODD) % 2**32)
    return content[:start] + new + content[end:]


def load_damaged(seed, count, forms):
    chance, outcomes = random.Random(seed), Counter()
    for form in forms:
        files = list(map(bytes, FILES[form]()))
        for _ in range(count):
            content = damaged(chance.choice(files), form in ("json", "txt"), chance)
            faulthandler.dump_traceback_later(120, exit=True)
            try:
                load_model(content, wanted_class=1)
                outcomes["loaded"] += 1
            except InputError:
                outcomes["refused"] += 1
    faulthandler.cancel_dump_traceback_later()
    return dict(outcomes)


if __name__ == "__main__":
    faulthandler.enable()
    warnings.simplefilter("ignore")
    print(load_damaged(int(sys.argv[1]), int(sys.argv[2]), sys.argv[3:] or FILES))
