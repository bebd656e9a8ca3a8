"""Spreads calibration over Ray workers, then converts from the merged statistics.

    python examples/calibrate_with_ray.py testdata/fashion.pb testdata/fashion.npz fashion.tflite

Every worker must see the model and the samples at the same paths.
"""

import argparse
import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import quantize


def convert_in_shards(model: Path, data: Path, shards: int) -> quantize.Result:
    import ray

    @ray.remote
    def calibrate(index: int) -> quantize.Statistics:
        return quantize.calibrate(model, data, shard=(index, shards), threads=1)

    statistics = ray.get([calibrate.remote(index) for index in range(shards)])
    return quantize.convert(model, stats=quantize.merge(statistics), effort="fast")


@contextmanager
def local_cluster() -> Iterator[None]:
    """A cluster that talks only over loopback. For your own, call `ray.init(address=...)` instead."""
    with tempfile.TemporaryDirectory() as home:
        # Without this file Ray asks the clouds' metadata services where it runs, even with usage statistics off.
        Path(home, "ray_bootstrap_config.yaml").write_text("{}")
        # Ray reads these on import. Despite its name, the last one keeps it on loopback on every system.
        os.environ.update(HOME=home, RAY_USAGE_STATS_ENABLED="0", RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER="0")
        import ray

        with ray.init(address="local", num_cpus=2, include_dashboard=False, object_store_memory=100 << 20):
            yield


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    for name in ("model", "data", "out"):
        parser.add_argument(name, type=Path)
    parser.add_argument("--shards", type=int, default=4)
    arguments = parser.parse_args()
    with local_cluster():
        convert_in_shards(arguments.model.resolve(), arguments.data.resolve(), arguments.shards).save(arguments.out)


if __name__ == "__main__":
    main()
