name: CI

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

jobs:
  test:
    runs-on: ubuntu-24.04
    timeout-minutes: 90
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      - uses: mamba-org/setup-micromamba@v2
      - name: Install, lint and test
        # Root installs the data set and makes the network namespace. The CPU build of torch is small.
        run: sudo env "PATH=$PATH" PIP_EXTRA_INDEX_URL=https://download.pytorch.org/whl/cpu .ci/run
