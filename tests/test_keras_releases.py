"""Files that older releases of Keras saved, against what those releases made of the same samples.

`scripts/make_keras_releases.py` writes them.
"""

import json
import zipfile
from pathlib import Path

import h5py
import numpy as np
import pytest

from support import FLOAT_DB, REPOSITORY, Source, assert_matches, convert, random_samples, refusal, run, scratch
from support.keras_sources import functional, keras_module, randomized, saved

FOLDER = REPOSITORY / "testdata" / "keras"
RELEASES = ["2.2.4", "2.15.0", "3.3.3", "3.8.0", "3.11.3"]
FLOAT = ("--scheme", "float32")


def models_of(release):
    with zipfile.ZipFile(FOLDER / f"{release}.zip") as archive:
        return [name for name in archive.namelist() if not name.endswith(".npz")]


@pytest.mark.parametrize(("release", "name"), [(release, name) for release in RELEASES for name in models_of(release)])
def test_a_file_means_what_its_release_meant(release, name):
    path = scratch(name)
    with zipfile.ZipFile(FOLDER / f"{release}.zip") as archive:
        path.write_bytes(archive.read(name))
        arrays = dict(np.load(archive.open(f"{Path(name).stem}.npz")))
    model = convert(path, *FLOAT, data=None)
    samples = {name: arrays.pop(name) for name in model.inputs}
    expected = {name: arrays.pop(f"y{index}") for index, name in enumerate(model.outputs)}
    assert not arrays
    assert_matches(model, Source(path, samples, expected), FLOAT_DB)


def restated(source, version, change=lambda config: None):
    with h5py.File(source.path, "r+") as file:
        config = json.loads(file.attrs["model_config"])
        change(config)
        file.attrs["model_config"] = json.dumps(config)
        file.attrs["keras_version"] = file["model_weights"].attrs["keras_version"] = version
    return source


def test_upsampling_is_refused_where_one_version_stands_for_two_meanings():
    k = keras_module(2)
    model = randomized(k.Sequential([k.Input((3, 4, 2), name="x"), k.layers.UpSampling2D(interpolation="bilinear")]))
    (source,) = saved(model, random_samples({"x": (1, 3, 4, 2)}), [".h5"])
    # TensorFlow 1.14 did not yet write `ragged`.
    assert_matches(convert(restated(source, "2.2.4-tf"), *FLOAT, data=None), source, FLOAT_DB)
    restated(source, "2.2.4-tf", lambda config: config["config"]["layers"][0]["config"].pop("ragged"))
    assert "TensorFlow 1.15 changed bilinear upsampling" in refusal(source.path, *FLOAT)


@pytest.mark.parametrize(
    ("version", "build", "reason"),
    [
        ("2.2.4", lambda n, x: n.Dot(-1)([x, x]), "over 3 axes"),
        ("2.4.0", lambda n, x: n.GRU(2)(n.ReLU()(n.Masking()(n.Reshape((4, 2))(x)))), "mask cannot be followed"),
    ],
)
def test_what_releases_of_one_version_disagree_on_is_refused(version, build, reason):
    (source,) = saved(*functional(2, lambda k, x: build(k.layers, x), (2, 2, 2)), [".h5"])
    assert reason in refusal(restated(source, version).path, *FLOAT)


def test_a_faint_vector_has_the_floor_of_its_release():
    def build(k, x):
        return k.layers.UnitNormalization()(x)

    faint = np.full((2, 1, 4), 1e-8, np.float32)
    # Up to 3.5 the layer is that of Keras 2, which gives the expected values.
    (source,), (old,) = (saved(*functional(version, build, faint), [".h5"], names=["y"]) for version in (3, 2))
    for release, wanted in [("3.5.0", old), ("3.6.0", source)]:
        (got,) = run(convert(restated(source, release), *FLOAT, data=None), source.samples).values()
        np.testing.assert_allclose(got, wanted.expected["y"], rtol=1e-5)


@pytest.mark.parametrize("version", [2, 3])
def test_floor_division_rounds_as_its_release_does(version):
    tenths = np.float32([[[0.3, 0.5, 0.7, 1, 2, -1, 255]]])
    (source,) = saved(*functional(version, lambda k, x: x // 0.1, tenths), [".keras"])
    assert_matches(convert(source, *FLOAT), source, FLOAT_DB)
