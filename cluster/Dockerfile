# One image for head, workers and submitter. From the repository's root:
#   docker build -f cluster/Dockerfile -t optworkers .
FROM python:3.11-slim

# Kernels are compiled for this processor level, not for the machine that builds the image, so
# that every node can load them. On Arm, pass --build-arg CPU=neoverse-n1.
ARG CPU=x86-64-v3
ARG RAY_VERSION=2.61.0

COPY pyproject.toml README.md LICENSE /src/
COPY optworkers /src/optworkers
RUN pip install --no-cache-dir /src "ray[default]==$RAY_VERSION"

RUN useradd --uid 1000 --create-home ray
USER 1000
WORKDIR /home/ray

ENV NUMBA_CPU_NAME=$CPU NUMBA_CPU_FEATURES="" NUMBA_CACHE_DIR=/home/ray/kernels
ENV ORT_DISABLE_TELEMETRY=1
RUN optworkers compile

CMD ["optworkers", "--help"]
