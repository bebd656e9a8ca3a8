"""Has older releases of Keras save the models of keras_release_models.py, into testdata/keras/RELEASE.zip.

Run it in the project's environment, whose TensorFlow the releases of Keras 3 use. Each release is installed in a
temporary folder. Keras 2.2.4 needs TensorFlow 1, and so a Python 3.7.
"""

import argparse
import os
import subprocess
import sys
import tempfile
import zipfile
from dataclasses import dataclass
from pathlib import Path

SCRIPTS = Path(__file__).resolve().parent
DESTINATION = SCRIPTS.parent / "testdata" / "keras"


@dataclass(frozen=True)
class Release:
    version: str
    # What it needs in place of the environment's own packages.
    requirements: tuple[str, ...] = ()
    needs_old_python: bool = False


RELEASES = [
    Release("2.2.4", ("tensorflow==1.15.5", "protobuf==3.20.3", "h5py==2.10.0"), needs_old_python=True),
    Release("2.15.0", ("tensorflow-cpu==2.15.1",)),
    Release("3.3.3"),
    Release("3.8.0"),
    Release("3.11.3"),
]


def make(release: Release, python: str) -> None:
    with tempfile.TemporaryDirectory() as scratch:
        packages, models = Path(scratch, "packages"), Path(scratch, "models")
        models.mkdir()
        install = [python, "-m", "pip", "install", "--quiet", "--disable-pip-version-check", "--no-compile"]
        wanted = [f"keras=={release.version}", *(release.requirements or ["--no-deps"])]
        subprocess.run([*install, "--target", str(packages), *wanted], check=True)
        settings = {"PYTHONPATH": str(packages), "KERAS_HOME": scratch, "KERAS_BACKEND": "tensorflow"}
        command = [python, str(SCRIPTS / "keras_release_models.py"), release.version, str(models)]
        subprocess.run(command, env=os.environ | settings, check=True)
        DESTINATION.mkdir(exist_ok=True)
        with zipfile.ZipFile(DESTINATION / f"{release.version}.zip", "w") as archive:
            for path in sorted(models.iterdir()):
                archive.writestr(zipfile.ZipInfo(path.name), path.read_bytes(), zipfile.ZIP_DEFLATED, compresslevel=9)


def main() -> None:
    known = {release.version: release for release in RELEASES}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("releases", nargs="*", metavar="RELEASE", help=f"any of {', '.join(known)}; all by default")
    parser.add_argument("--old-python", default="python3.7", help="a Python 3.7 with pip (default: %(default)s)")
    arguments = parser.parse_args()
    if unknown := [version for version in arguments.releases if version not in known]:
        parser.error(f"no such release: {', '.join(unknown)}")
    for version in arguments.releases or known:
        release = known[version]
        make(release, arguments.old_python if release.needs_old_python else sys.executable)


if __name__ == "__main__":
    main()
