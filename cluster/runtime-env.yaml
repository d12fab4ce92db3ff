# Brings optworkers to a Ray cluster that does not have it. From the repository's root:
#   optworkers submit JOB --address ... --out ... --runtime-env cluster/runtime-env.yaml
# Each node installs these and compiles the kernels once; the image spares it both.
py_modules:
  - optworkers
pip:
  - aiohttp>=3.13
  - chardetng-py>=0.3.5
  - cma>=4.2
  - filelock>=3.24.2
  - highspy>=1.16
  - jinja2>=3.1.6
  - llvmlite>=0.50,<0.51
  - markupsafe>=3
  - matplotlib>=3.10
  - ml_dtypes>=0.5.4,!=0.7.0
  - numba>=0.68,<0.69
  - numpy>=2.2
  - onnx>=1.19
  - onnxruntime>=1.30
  - platformdirs>=4.4
  - protobuf>=6.31.1
  - psutil>=7
  - pyarrow>=22
  - pydantic>=2.12
  - pyyaml>=6.0.2
  - rich>=14
  - scipy>=1.15
  - threadpoolctl>=3.6
  - tomli-w>=1.2
  - treelite>=4.8
  - typer>=0.20
  - xxhash>=3.5
