"""The bundled example: load changes that cut the dispatch cost of a power grid."""

from importlib import resources
from pathlib import Path

FILES = ("job.toml", "model.onnx", "rows.parquet", "CREDIT.md")


def write_demo(folder: Path) -> Path:
    """Write the example's files into the folder, and return its job file."""
    folder.mkdir(parents=True, exist_ok=True)
    for name in FILES:
        (folder / name).write_bytes(resources.files(__name__).joinpath(name).read_bytes())
    return folder / "job.toml"
