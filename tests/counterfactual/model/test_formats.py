"""A file's content says what it is, whatever its name."""

import gzip
import io
import json
import pickle
import tarfile
import zipfile

import joblib
import lightgbm
import numpy as np
import pytest
import xgboost
from pytest import approx

from optworkers.counterfactual.models import load_model, side_files
from optworkers.errors import InputError

ROWS = np.random.default_rng(0).random((60, 3))
XGBOOST = xgboost.XGBRegressor(n_estimators=2, n_jobs=1).fit(ROWS, ROWS.sum(axis=1))
LIGHTGBM = lightgbm.LGBMRegressor(n_estimators=2, n_jobs=1, verbose=-1).fit(ROWS, ROWS.sum(axis=1))


def written(write):
    write(stream := io.BytesIO())
    return stream.getvalue()


def zipped(*names):
    def write(stream):
        with zipfile.ZipFile(stream, "w") as archive:
            for name in names:
                archive.writestr(name, bytes(10_000))

    return written(write)


@pytest.mark.parametrize("name", ["model", "model.bst", "model.onnx", "model.txt", "model.pkl"])
def test_a_model_loads_under_any_name(tmp_path, name):
    for content, expected in [
        (XGBOOST.get_booster().save_raw("ubj"), XGBOOST.predict(ROWS)),
        (XGBOOST.get_booster().save_raw("json"), XGBOOST.predict(ROWS)),
        (LIGHTGBM.booster_.model_to_string().encode(), LIGHTGBM.predict(ROWS)),
        (written(lambda stream: np.savez(stream, W0=np.ones((1, 3)))), ROWS.sum(axis=1)),
    ]:
        (path := tmp_path / name).write_bytes(content)
        assert load_model(path).predict(ROWS) == approx(expected, rel=1e-6)
        assert side_files(str(path)) == []


OTHERS = {
    "is empty": b"",
    "Git LFS pointer": b"version https://git-lfs.github.com/spec/v1",
    "web page": b"\n<!DOCTYPE html><html>",
    "pickle can run code": pickle.dumps(XGBOOST),
    "a pickle can": pickle.dumps(XGBOOST, 0),
    "pickle.*save_model": zipped("archive/data.pkl", "archive/data/0"),
    "compressed.*joblib": written(lambda stream: joblib.dump(XGBOOST, stream, 3)),
    "compressed. Unpack it": gzip.compress(b"tree\n", mtime=0),
    "tar archive": tarfile.TarInfo("model.json").tobuf(),
    "ZIP archive": zipped("model.json"),
    "Keras archive": zipped("metadata.json", "config.json", "model.weights.h5"),
    "skops": zipped("1.npy", "schema.json"),
    "HDF5": b"\x89HDF\r\n",
    "safetensors": (80).to_bytes(8, "little") + b'{"weight":',
    "PMML": b'<?xml version="1.0"?>\n<PMML version="4.4">',
    "MLflow": b"artifact_path: model\nflavors:\n  xgboost:\n",
    "single NumPy array": written(lambda stream: np.save(stream, ROWS)),
    "old binary format": b"binf" + bytes(200),
    "LightGBM's trees.*not `dump_model`": json.dumps(LIGHTGBM.booster_.dump_model()).encode(),
    "XGBoost's trees": b"booster[0]:\n" + XGBOOST.get_booster().get_dump()[0].encode(),
    "not an ONNX model, nor": b"income,debt\n1,2\n",
    "not an ONNX model, or is cut short": b"\x08\x09\x12",
}


@pytest.mark.parametrize("message", OTHERS)
def test_any_other_file_is_called_what_it_is(tmp_path, message):
    (path := tmp_path / "model.onnx").write_bytes(OTHERS[message])
    with pytest.raises(InputError, match=f"model.onnx cannot be used: .*{message}"):
        load_model(path)


def test_a_folder_is_called_one_and_its_largest_file_comes_first(tmp_path):
    (tmp_path / "MLmodel").write_text("flavors:")
    (tmp_path / "model.xgb").write_bytes(XGBOOST.get_booster().save_raw())
    with pytest.raises(InputError, match=r"is a folder, which holds model\.xgb, MLmodel"):
        load_model(tmp_path)
