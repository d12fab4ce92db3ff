"""Tells a model file's format from its content, since people name such files as they please."""

import json
import re
from enum import StrEnum

from optworkers.errors import InputError

# Every signature lies within this many bytes of a file's start, or of a ZIP archive's end.
SIGNATURE_BYTES = 4096


class Format(StrEnum):
    """Each is written as its usual suffix."""

    ONNX = ".onnx"
    NPZ = ".npz"
    XGBOOST = ".json"
    LIGHTGBM = ".txt"
    CATBOOST = ".cbm"


_SAVE = "Load it yourself, and write a file for jobs with optworkers.counterfactual.save_model"
_PICKLE = (
    "a pickle can run code, so it is never opened. Load it in a Python file of your own and name "
    'that, as in `model = "scoring.py:model"`; or write a file for jobs with save_model.'
)


def _foreign(name: str) -> str:
    return f"it is {name}, which is not read. Export the model to ONNX."


def _dump(library: str) -> str:
    return f"it describes {library}'s trees. Write the model with `save_model`, not `dump_model`."


# For each, the first pattern that matches gives the format, or why the file cannot be used.
_ARCHIVES = {
    r".*\.pkl": _PICKLE,
    r".*schema\.json": f"it is a skops file, which is not read. {_SAVE}.",
    r".*weights\.h5": _foreign("a Keras archive"),
    r".*model\.ini": _foreign("an H2O MOJO"),
    r".*\.npy": Format.NPZ,
    r"": "it is a ZIP archive, but not of NumPy's arrays. Unpack it, and name the model's file.",
}
_BINARY = {
    r"CBM1": Format.CATBOOST,
    r"\{[iUIlL]\x00*[\x01-\x20](learner|version|Config|Model)": Format.XGBOOST,
    r"binf|.{100,200}\x00{7}(gbtree|gblinear|dart)": (
        "it is in XGBoost's old binary format. Load it in XGBoost 3.0 or older, and save it to a "
        "path that ends in .json."
    ),
    r"\x80[\x02-\x05]|c[\w.]+\n\w+\n|\(dp\d\n": _PICKLE,
    r"\x1f\x8b|BZh|\xfd7zXZ|\x78[\x01\x5e\x9c\xda]|\x04\x22M\x18|\x28\xb5\x2f\xfd|\]\x00\x00": (
        f"it is compressed. Unpack it; or, if joblib wrote it, know that {_PICKLE}"
    ),
    r".{257}ustar": "it is a tar archive. Unpack it, and name the model's file.",
    r"\x89HDF": _foreign("an HDF5 file, as Keras writes"),
    r".{4}TFL3": _foreign("a TensorFlow Lite model"),
    r".{4}ORTM": "it is in onnxruntime's own format. Name the ONNX file that it was made from.",
    r'.{4}\x00{4}\{"': _foreign("a safetensors file, of weights without their network"),
    r"\x93NUMPY": "it is a single NumPy array. Save a network's arrays with numpy.savez.",
    r"PAR1": "it is a Parquet table, not a model.",
    r"[\x08\x12\x3a]": Format.ONNX,
}
_TEXTS = {
    r"tree\s*[\r\n]": Format.LIGHTGBM,
    r'\{\s*"name":\s*"tree"': _dump("LightGBM"),
    r'booster\[0\]|\[\s*\{\s*"nodeid"': _dump("XGBoost"),
    r'\{\s*"(ctr_data|features_info|model_info|oblivious_trees)"': Format.CATBOOST,
    r'\{\s*"(learner|version|Config|Model)"': Format.XGBOOST,
    r"<.*\bPMML\b": _foreign("a PMML document"),
    r"(?i)<(!doctype )?html": "it is a web page. Download the model's file itself.",
    r"version https://git-lfs": "it is a Git LFS pointer. Fetch the model with `git lfs pull`.",
    r"(.*\n)?flavors:": "it describes an MLflow model. Name the model's file, which is beside it.",
    r"$": "it is empty. Save or copy the model again.",
    r"": (
        "it is not an ONNX model, nor a file of XGBoost, LightGBM, CatBoost or numpy.savez. "
        f"{_SAVE}."
    ),
}


def format_of(content: bytes) -> Format:
    """Raises an InputError that names any other format."""
    head = content[:SIGNATURE_BYTES]
    if head.startswith(b"PK"):
        found = _look_up(_ARCHIVES, (head + content[-SIGNATURE_BYTES:]).decode("latin-1"))
    else:
        found = _look_up(_BINARY, head.decode("latin-1"))
        found = found or _look_up(_TEXTS, as_text(head, "ignore").lstrip())
    if not isinstance(found, Format):
        raise InputError(found)
    return found


def as_text(content: bytes, errors: str = "strict") -> str:
    """UTF-8, or the UTF-16 that Windows may have made of it."""
    return content.decode(json.detect_encoding(content), errors)


def _look_up(signatures: dict[str, str], text: str) -> str:
    return next((found for key, found in signatures.items() if re.match(key, text, re.DOTALL)), "")
