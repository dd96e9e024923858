#!/bin/sh
# Installs the project in this folder, with every back end, into UV_PROJECT_ENVIRONMENT. Arguments go to `uv sync`.
# The install is editable, so a checkout that is mounted over this folder takes its place.
set -eu
: "${UV_PROJECT_ENVIRONMENT:?must name the venv to build}"
uv sync --all-extras --no-dev "$@"
# Under Slurm the image runs as the user, and COPY keeps the modes of whoever built it.
chmod -R a+rX .
