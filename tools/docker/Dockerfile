# From the repository's root: docker build -f tools/docker/Dockerfile -t nemo-rl .
# The base has nvcc, with which vLLM compiles some kernels on first use. Its CUDA is the one that torch is built for.
ARG BASE=nvidia/cuda:13.0.2-devel-ubuntu24.04
FROM ${BASE}

# Triton and torch.compile call a compiler and need Python's headers, NCCL loads the RDMA libraries, some of Gym's
# servers install from git, and KubeRay's probes call wget.
RUN apt-get update \
    && DEBIAN_FRONTEND=noninteractive apt-get install -y --no-install-recommends \
        build-essential ca-certificates git ibverbs-providers libnuma1 librdmacm1 python3-dev python3-venv wget \
    && rm -rf /var/lib/apt/lists/* \
    && python3 -m venv /opt/uv \
    && /opt/uv/bin/pip install --no-cache-dir uv

# Nothing is under a home folder, which Slurm's containers replace with the user's. uv writes to its cache whenever it
# runs, so that is in /tmp. With UV_NO_SYNC, `uv run` in a mounted checkout takes the baked venv as it is.
ENV UV_PROJECT_ENVIRONMENT=/opt/venv \
    UV_PYTHON_INSTALL_DIR=/opt/python \
    UV_CACHE_DIR=/tmp/uv-cache \
    UV_COMPILE_BYTECODE=1 \
    UV_NO_SYNC=1 \
    NEMO_RL_CACHE_DIR=/opt/cache \
    PATH=/opt/venv/bin:/opt/uv/bin:${PATH}
WORKDIR /opt/nemo-rl

# The largest layer comes first, so that a change to the code does not rebuild it.
COPY pyproject.toml .python-version README.md ./
COPY tools/docker/install.sh tools/docker/tidy.sh tools/docker/
RUN tools/docker/install.sh --no-install-project && tools/docker/tidy.sh

# Empty means every supported release of Gym, and every shipped recipe.
ARG GYM_VERSIONS=""
ARG RECIPES=""
COPY . .
RUN tools/docker/install.sh \
    && python tools/docker/build_venvs.py ${RECIPES} --gym ${GYM_VERSIONS} \
    && python tools/docker/check_venvs.py \
    && python -m compileall -q nemo_rl \
    && tools/docker/tidy.sh \
    && python tools/fingerprint.py > /opt/fingerprint.json

ENTRYPOINT []
CMD ["nemo-rl", "--help"]
