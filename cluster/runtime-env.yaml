# Brings optworkers to a Ray cluster that does not have it. From the repository's root:
#   optworkers submit JOB --address ... --out ... --runtime-env cluster/runtime-env.yaml
# Each node installs these and compiles the kernels once; the image spares it both.
py_modules:
  - optworkers
pip:
  - charset-normalizer
  - cma
  - filelock
  - highspy
  - jinja2
  - matplotlib>=3.10
  - numba
  - numpy
  - onnx
  - platformdirs
  - psutil
  - protobuf
  - pyarrow
  - pydantic
  - pyyaml
  - rich
  - scipy
  - threadpoolctl
  - tomli-w
  - typer
  - xxhash
