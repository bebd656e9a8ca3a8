# shellcheck shell=bash
# Sourced from the repository's root: makes .venv/pytorch, if need be, and names its Python in $PYTORCH_PYTHON.
# PyPI's PyTorch for Linux brings gigabytes of CUDA, so this takes conda-forge's CPU build, with micromamba.
PYTORCH_PYTHON=$PWD/.venv/pytorch/bin/python
if ! cmp -s tests/pytorch/requirements.txt .venv/pytorch/installed.txt; then
    rm -rf .venv/pytorch
    micromamba create --quiet --yes --prefix "$PWD/.venv/pytorch" --override-channels --channel conda-forge \
        python=3.11 pip pytorch-cpu=2.13.0 torchvision=0.28.0
    "$PYTORCH_PYTHON" -m pip install --quiet --disable-pip-version-check --requirement tests/pytorch/requirements.txt
    cp tests/pytorch/requirements.txt .venv/pytorch/installed.txt
fi
export PYTORCH_PYTHON
