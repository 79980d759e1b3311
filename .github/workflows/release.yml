# Builds every wheel for a version tag, and publishes them. This workflow has not been run yet.
name: release
on:
  push:
    tags: ["v*"]

jobs:
  compiled:
    strategy:
      matrix:
        include:
          - runner: ubuntu-24.04
            build-onednn: bash scripts/build_onednn.sh /opt/onednn
            environment: CMAKE_ARGS=-Ddnnl_DIR=/opt/onednn/lib/cmake/dnnl
          - runner: ubuntu-24.04-arm
    runs-on: ${{ matrix.runner }}
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version-file: .python-version
      - run: pip install cibuildwheel
      - run: cibuildwheel --config-file pyproject.toml --output-dir dist native
        env:
          CIBW_BEFORE_ALL: ${{ matrix.build-onednn }}
          CIBW_ENVIRONMENT: ${{ matrix.environment }}
      - run: |
          for file in plugins/*/CMakeLists.txt; do
            cibuildwheel --config-file pyproject.toml --output-dir dist "$(dirname "$file")"
          done
      - uses: actions/upload-artifact@v4
        with:
          name: wheels-${{ matrix.runner }}
          path: dist/*.whl

  pure:
    runs-on: ubuntu-24.04
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version-file: .python-version
      - run: pip install hatchling && python scripts/wheels.py dist --pure
      - uses: actions/upload-artifact@v4
        with:
          name: wheels-pure
          path: dist/*.whl

  # No other build has this oneDNN binary, so its tests run on the wheels.
  test:
    needs: [compiled, pure]
    runs-on: ubuntu-24.04
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version-file: .python-version
      - uses: actions/download-artifact@v4
        with:
          pattern: wheels-*
          path: dist
          merge-multiple: true
      - run: pip install --group test --find-links dist dist/opweld-*.whl && opweld plugins
      - run: python -c "import opweld_native as native; assert native.onednn_version() >= (3, 13, 4)"
      - run: pytest -m 'onednn and not install' native plugins

  publish:
    needs: test
    runs-on: ubuntu-24.04
    environment: pypi
    permissions:
      id-token: write
    steps:
      - uses: actions/download-artifact@v4
        with:
          pattern: wheels-*
          path: dist
          merge-multiple: true
      - uses: pypa/gh-action-pypi-publish@release/v1
