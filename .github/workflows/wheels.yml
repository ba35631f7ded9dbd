# Makes the release wheels for a tag, and keeps them as the run's artifacts. It publishes nothing.
name: wheels

on:
  push:
    tags: ["v*"]
  workflow_dispatch:

permissions:
  contents: read

jobs:
  wheel:
    runs-on: ubuntu-latest
    strategy:
      fail-fast: false
      matrix:
        include:
          # The script fetches nvcc, from NVIDIA's wheels.
          - cuda: 13
            image: quay.io/pypa/manylinux_2_28_x86_64
            torches: "2.11 2.12 2.13 2.14 2.15 2.16"
            index: ""
          # CUDA 12 has no wheel of nvcc, and its builds of torch are on PyTorch's own index.
          - cuda: 12
            image: pytorch/manylinux2_28-builder:cuda12.6
            torches: "2.11"
            index: https://download.pytorch.org/whl/cu126
    steps:
      - uses: actions/checkout@v4
      - name: Make the wheel
        env:
          IMAGE: ${{ matrix.image }}
          TORCHES: ${{ matrix.torches }}
          PIP_EXTRA_INDEX_URL: ${{ matrix.index }}
        run: |
          docker run --rm -v "$PWD:/torchops" -w /torchops -e TORCHES -e PIP_EXTRA_INDEX_URL -e MAX_JOBS=4 "$IMAGE" bash -ec '
            /opt/python/cp312-cp312/bin/python -m venv /tmp/tools
            /tmp/tools/bin/pip install -r requirements-wheel.txt
            /tmp/tools/bin/python -m build_support.wheel $TORCHES'
      - uses: actions/upload-artifact@v4
        with:
          name: wheel-cu${{ matrix.cuda }}
          path: dist/*.whl
          if-no-files-found: error
