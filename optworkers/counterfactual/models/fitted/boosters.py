"""XGBoost, LightGBM and CatBoost objects, by way of the files that those libraries write."""

import json
from typing import Any

import numpy as np

from optworkers.counterfactual.models.boosters.booster import Hints
from optworkers.counterfactual.models.boosters.catboost import catboost_file, catboost_reading
from optworkers.counterfactual.models.boosters.files import read_booster
from optworkers.counterfactual.models.ensembles.trees import TreeSum
from optworkers.counterfactual.models.fitted.judges import libraries_of
from optworkers.counterfactual.models.formats import Format
from optworkers.counterfactual.models.reading import Reading
from optworkers.errors import InputError


def is_booster(fitted: Any) -> bool:
    return not libraries_of(fitted).isdisjoint({"xgboost", "lightgbm", "catboost"})


def booster_file(fitted: Any) -> tuple[bytes, Format]:
    """A file that predicts as the object does."""
    if (code := _missing_code(fitted)) is not None:
        raise InputError(
            f"it takes {code} for a missing value, which its file cannot say. Save it as .onnx."
        )
    return _own_file(fitted)


def booster_reading(fitted: Any, hints: Hints) -> Reading:
    """For its structure and its inputs. The object itself is the judge."""
    if "catboost" in libraries_of(fitted):
        return catboost_reading(fitted, hints)
    if "lightgbm" in libraries_of(fitted):
        return read_booster(*_own_file(fitted), hints)
    # Where XGBoost stores no levels, it takes the codes of whatever frame it is given.
    names = (fitted.get_booster() if hasattr(fitted, "fit") else fitted).feature_names
    inputs, (output,) = read_booster(*_own_file(fitted), Hints(plain=names or ()))
    structure, code = output.structure, _missing_code(fitted)
    if code is not None and not isinstance(structure, str) and isinstance(structure.terms, TreeSum):
        columns = [column.blanking(code, code) for column in structure.terms.columns]
        structure = structure._replace(terms=structure.terms._replace(columns=columns))
    return Reading(inputs, [output._replace(structure=structure)])


def _own_file(fitted: Any) -> tuple[bytes, Format]:
    has_scikit_api = hasattr(fitted, "fit")
    if "catboost" in libraries_of(fitted):
        return catboost_file(fitted, "cbm"), Format.CATBOOST
    if "lightgbm" in libraries_of(fitted):
        text = (fitted.booster_ if has_scikit_api else fitted).model_to_string()
        if hasattr(fitted, "classes_"):
            classes = json.dumps([str(label) for label in fitted.classes_])
            text = text.replace("\n", f"\nclass_names={classes}\n", 1)
        return text.encode(), Format.LIGHTGBM
    if has_scikit_api:
        booster = fitted.get_booster()
    else:
        booster = fitted.copy()
        booster.set_attr(best_iteration=None, best_ntree_limit=None)  # it predicts with all trees
    return bytes(booster.save_raw("json")), Format.XGBOOST


def _missing_code(fitted: Any) -> float | None:
    """The number that XGBoost takes for an empty cell, as the float32 that it compares."""
    code = getattr(fitted, "missing", None)
    return None if code is None or code != code else float(np.float32(code))
