#!/usr/bin/env bash
# Resolves pyproject.toml afresh and writes the images' pins, with hashes, into this folder or the one given.
# torch and its CUDA libraries get a file of their own, which the CPU image leaves out.
set -euo pipefail
folder=$(cd "${1:-$(dirname "$0")}" && pwd)
cd "$(dirname "$0")/.."

uv lock --quiet --upgrade
uv export --frozen --no-dev --no-emit-workspace --no-header --no-annotate | awk -v folder="$folder" '
    /^[a-z0-9]/ { file = folder (/^(torch==|triton==|nvidia-|cuda-)/ ? "/requirements-cuda.txt" : "/requirements.txt") }
    !started[file]++ { print "# Written by docker/pin.sh." > file }
    { print > file }'
