name: CI

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

jobs:
  tests:
    runs-on: ubuntu-latest
    timeout-minutes: 60
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      - name: Make room for two installations of PyTorch
        run: sudo rm -rf /usr/local/lib/android /usr/share/dotnet
      - name: Run every check, as root for the network namespaces
        run: sudo env "PATH=$PATH" bash .ci/run

  compose:
    runs-on: ubuntu-latest
    timeout-minutes: 30
    steps:
      - uses: actions/checkout@v4
      - name: docker compose up, to a finished run
        run: make docker-demo
      - uses: actions/upload-artifact@v4
        with:
          name: report
          path: docker/out/*/report.html
          if-no-files-found: error
