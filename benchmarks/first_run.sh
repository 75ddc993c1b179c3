#!/usr/bin/env bash
# The seconds from `make run` in a new clone to a proxy that is ready, with no package cached.
# Usage: benchmarks/first_run.sh COMMIT PORT
set -euo pipefail -m
folder=$(mktemp -d)
trap 'kill -- -$! 2>/dev/null; wait; rm -rf "$folder"' EXIT
git clone -q "$(git rev-parse --show-toplevel)" "$folder/clone"
git -C "$folder/clone" checkout -q "$1"

SECONDS=0
UV_CACHE_DIR=$folder/uv PIP_CACHE_DIR=$folder/pip XDG_STATE_HOME=$folder \
    make -C "$folder/clone" run ARGS="--port $2" >"$folder/log" 2>&1 &
until curl -sf "http://127.0.0.1:$2/readyz" >/dev/null; do
    kill -0 $! || { tail "$folder/log"; exit 1; }
    [ -n "${installed:-}" ] || ! compgen -G "$folder/clone/.venv/.[rs]e*" >/dev/null || installed=$SECONDS
    sleep 0.5
done
echo "$1: installed in $installed s, ready in $SECONDS s"
