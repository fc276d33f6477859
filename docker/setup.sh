#!/bin/sh
# Gives the demo's server and sites their folders, and each site a third of the digits.
set -eu

if [ ! -f server/server.toml ]; then
  novalayer deploy init . --server superlink --sites site-a,site-b,site-c
fi

split=$(mktemp -d)
novalayer partition --clients 3 --out "$split"
client=0
for site in site-a site-b site-c; do
  mkdir -p "sites/$site/data"
  cp "$split/$client"/* "sites/$site/data/"
  client=$((client + 1))
done
rm -r "$split"
