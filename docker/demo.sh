#!/bin/sh
# Runs the compose demo to its end, and takes it down again however it ends.
set -u
here=$(dirname "$0")

compose() {
  docker compose -f "$here/compose.yaml" "$@"
}

finish() {
  compose stop
  # The containers write as their own user. The folder's owner is ours, also in rootless Docker.
  compose run --rm --no-deps permissions chown -R --reference=runs runs
  compose down
}

mkdir -p "$here/out"
trap finish EXIT
trap 'exit 130' INT TERM

compose up --build --detach && compose logs --follow job
if [ "$(compose ps --all --format '{{.State}} {{.ExitCode}}' job)" != "exited 0" ]; then
  compose logs --no-color --tail 100
  echo "The demo has failed. The logs of every service are above." >&2
  exit 1
fi
ls "$here"/out/*/report.html
