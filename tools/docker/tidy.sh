#!/bin/sh
# Removes what a layer should not keep. It must run in the step that installed it, or the layer keeps it anyway.
set -eu
: "${UV_PROJECT_ENVIRONMENT:?}" "${NEMO_RL_CACHE_DIR:?}" "${UV_CACHE_DIR:?}"
# Ray's Java archive serves only Java workers, and is what vulnerability scanners report.
for venv in "$UV_PROJECT_ENVIRONMENT" "$NEMO_RL_CACHE_DIR"/venvs/*; do
    rm -rf "$venv"/lib/python*/site-packages/ray/jars
done
# Venvs hold hard links into uv's cache, so they stay whole, and go on sharing files with each other.
rm -rf "$UV_CACHE_DIR"
