# shellcheck shell=bash
# Sourced from the repository's root: makes .venv with the pinned Python packages, if need be, and activates it.
if ! cmp -s tests/requirements.txt .venv/installed.txt; then
    "${PYTHON:-python3}" -c 'import sys; sys.exit(sys.version_info < (3, 11))' || {
        echo "error: the tests need Python 3.11 or later; name one in \$PYTHON" >&2
        exit 1
    }
    "${PYTHON:-python3}" -m venv .venv
    .venv/bin/python -m pip install --quiet --disable-pip-version-check --requirement tests/requirements.txt
    cp tests/requirements.txt .venv/installed.txt
fi
source .venv/bin/activate
