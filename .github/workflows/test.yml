name: test

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

concurrency:
  group: test-${{ github.ref }}
  cancel-in-progress: true

jobs:
  test:
    strategy:
      fail-fast: false
      matrix:
        target: [test, test-slow]
    runs-on: ubuntu-24.04
    timeout-minutes: 45
    env:
      UV_NO_CACHE: "1" # The environment takes 7 GB, and a cache would double that.
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.13"
      - run: make ${{ matrix.target }}
