# One image for head, workers and submitter. From the repository's root:
#   docker build -f cluster/Dockerfile -t optworkers .
ARG BASE=python:3.11-slim
FROM $BASE

# Kernels are compiled for this processor level, not for the machine that builds the image, so
# that every node can load them. On Arm, pass --build-arg CPU=neoverse-n1.
ARG CPU=x86-64-v3
ARG RAY_VERSION=2.61.0

# The libraries have a layer of their own, which outlasts a change to the package. pandas is for a
# model in a Python file. What is deleted, no job uses: Java and reinforcement learning in Ray,
# Arrow Flight, the C interfaces of Arrow and onnxruntime, and the libraries' tests.
COPY pyproject.toml /src/
RUN python -c 'import sys, tomllib; print(*tomllib.load(sys.stdin.buffer)["project"]["dependencies"], sep="\n")' \
      < /src/pyproject.toml > /src/requirements.txt \
    && pip install --no-cache-dir --requirement /src/requirements.txt "ray[default]==$RAY_VERSION" pandas \
    && cd "$(python -c 'import sysconfig; print(sysconfig.get_path("purelib"))')" \
    && rm -rf ray/jars ray/rllib pyarrow/*flight* pyarrow/include onnxruntime/capi/libonnxruntime.so* \
      onnx/backend/test matplotlib/tests numba/tests numba/cuda/tests pandas/tests pyarrow/tests \
      scipy/*/tests scipy/*/*/tests

COPY README.md LICENSE /src/
COPY optworkers /src/optworkers
RUN pip install --no-cache-dir --no-deps /src

RUN useradd --uid 1000 --create-home ray
USER 1000
WORKDIR /home/ray

ENV NUMBA_CPU_NAME=$CPU NUMBA_CPU_FEATURES="" NUMBA_CACHE_DIR=/home/ray/kernels
ENV ORT_DISABLE_TELEMETRY=1 MPLCONFIGDIR=/tmp/matplotlib
RUN optworkers compile

CMD ["optworkers", "--help"]
