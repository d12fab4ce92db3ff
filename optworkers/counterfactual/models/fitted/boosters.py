"""XGBoost, LightGBM and CatBoost objects, as the files that those libraries write."""

import json
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from optworkers.counterfactual.models.fitted.judges import libraries_of
from optworkers.errors import InputError


def is_booster(fitted: Any) -> bool:
    return not libraries_of(fitted).isdisjoint({"xgboost", "lightgbm"})


def booster_file(fitted: Any) -> tuple[bytes, str]:
    """A file that predicts as the object does, and its suffix."""
    has_scikit_api = hasattr(fitted, "fit")
    if has_scikit_api and not hasattr(fitted, "n_features_in_"):
        raise InputError(f"its {type(fitted).__name__} is not fitted. Call `fit` first.")
    if "lightgbm" in libraries_of(fitted):
        text = (fitted.booster_ if has_scikit_api else fitted).model_to_string()
        if hasattr(fitted, "classes_"):
            classes = json.dumps([str(label) for label in fitted.classes_])
            text = text.replace("\n", f"\nclass_names={classes}\n", 1)
        return text.encode(), ".txt"
    if has_scikit_api:
        if fitted.missing == fitted.missing and fitted.missing is not None:
            raise InputError(
                f"it takes {fitted.missing} for a missing value, which its file cannot say. Train "
                "it with NaN in that place."
            )
        booster = fitted.get_booster()
    else:
        booster = fitted.copy()
        booster.set_attr(best_iteration=None)  # a Booster predicts with all its trees
    return bytes(booster.save_raw("json")), ".json"


def catboost_file(fitted: Any) -> bytes:
    """As ONNX, which CatBoost writes only to a path."""
    if fitted.get_cat_feature_indices() or fitted.get_text_feature_indices():
        raise InputError(
            "CatBoost cannot export its own encoding of categories or text. Put a OneHotEncoder or "
            "a TargetEncoder before it in a pipeline, in place of `cat_features`."
        )
    with TemporaryDirectory() as folder:
        path = Path(folder, "model.onnx")
        fitted.save_model(str(path), format="onnx")
        return path.read_bytes()
