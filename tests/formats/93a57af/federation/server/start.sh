#!/bin/sh
command -v novalayer >/dev/null ||
  { echo "Activate the environment that has novalayer." >&2; exit 1; }
exec novalayer deploy server "$(dirname "$0")" "$@"
