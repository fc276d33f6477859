#!/bin/sh
# A table across three sites, over gRPC with TLS. Here all of them run on this machine.
# Usage: run.sh NEW-FOLDER [--SETTING VALUE ...]
set -eu
work=$1
shift

python "$(dirname "$0")/make_tables.py" "$work/tables"
novalayer deploy init "$work" --server "localhost:${PORT:-9092}" \
  --control-port "${CONTROL_PORT:-8000}" >/dev/null
for site in north east south; do
  folder=$work/sites/$site
  novalayer deploy invite "$work/server" "$site" --out "$work/$site.invitation" >/dev/null
  novalayer deploy join "$work/$site.invitation" "$folder" --data "$work/tables/$site.csv" >/dev/null
  novalayer deploy admit "$work/server" "$folder/request.txt" </dev/null
  # Each site approves the code that the settings name.
  for word in "$@"; do
    case $word in
    *.py:* | *timm:* | *hf:*) novalayer deploy approve "$folder" "${word#--*=}" ;;
    esac
  done
done

"$work/server/start.sh" --listen 127.0.0.1 >"$work/server.log" 2>&1 &
started=$!
trap 'kill $started; wait' EXIT
until grep -q Ready "$work/server.log"; do
  kill -0 "$started" || { cat "$work/server.log"; exit 1; }
  sleep 1
done
for site in north east south; do
  "$work/sites/$site/start.sh" >"$work/$site.log" 2>&1 &
  started="$started $!"
done

novalayer deploy submit "$work/server" --label-column diagnosis --rounds 5 --out "$work/run" "$@"

# At a site: see what has left, take its personal model, and label rows with it.
novalayer deploy audit "$work/sites/east"
novalayer export "$work/sites/east" --client east --out "$work/east.safetensors"
novalayer predict "$work/east.safetensors" "$work/tables/east.csv" --out "$work/east-labels.csv"
head -n 4 "$work/east-labels.csv"
