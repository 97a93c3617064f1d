"""One of two hosts that save a sharded state in each bucket, and restore it on another mesh too."""

import json
import sys

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from jaxlm.storage.places import Bucket
from jaxlm.train.checkpoints import Checkpoints
from jaxlm.train.hosts import join
from jaxlm.train.step import TrainState


def whole_state(step):
    """Random, so that it does not compress: two matrices of 1 MiB."""
    weights, moments = np.random.default_rng(step).integers(2**32, size=(2, 512, 512), dtype=np.uint32)
    fields = dict.fromkeys(TrainState._fields, ()) | {"params": {"weights": weights}}
    return TrainState(**fields)._replace(step=np.array(step, np.int32), optimizer={"moments": moments})


def sharded(state, *axes):
    mesh = Mesh(np.array(jax.devices()), ["all"])

    def place(leaf):
        sharding = NamedSharding(mesh, PartitionSpec(*axes[: leaf.ndim]))
        return jax.make_array_from_callback(leaf.shape, sharding, leaf.__getitem__)

    return jax.tree.map(place, state)


def require_restored(url, step, *axes):
    checkpoints = Checkpoints(url)
    assert checkpoints.latest_whole() == step
    restored = checkpoints.restore(step, sharded(whole_state(0), *axes))
    for ours, whole in zip(jax.tree.leaves(restored), jax.tree.leaves(whole_state(step)), strict=True):
        for shard in ours.addressable_shards:
            np.testing.assert_array_equal(shard.data, whole[shard.index])


def count_s3_transfers():
    """The stand-in for S3 keeps no count, so its client does."""
    import s3fs

    moved, get, put = {"read": [], "write": []}, s3fs.S3FileSystem._get_file, s3fs.S3FileSystem._put_file

    async def counted_get(self, key, path, **options):
        moved["read"].append(key)
        await get(self, key, path, **options)

    async def counted_put(self, path, key, **options):
        moved["write"].append(key)
        await put(self, path, key, **options)

    s3fs.S3FileSystem._get_file, s3fs.S3FileSystem._put_file = counted_get, counted_put
    Bucket.pieces = lambda _, name: sys.exit(f"{name} was read only to check it")
    return moved


if __name__ == "__main__":
    port, host, *buckets = sys.argv[1:]
    join(f"127.0.0.1:{port}", 2, int(host))
    moved = count_s3_transfers()
    for bucket in buckets:
        for run in ("same", "other"):
            with Checkpoints(f"{bucket}/{run}", keep_last=1) as checkpoints:
                for step in (1, 2) if run == "same" else (2,):
                    checkpoints.save(step, sharded(whole_state(step), "all"))
        require_restored(f"{bucket}/same", 2, "all")
        require_restored(f"{bucket}/other", 2, None, "all")
    print(json.dumps(moved))
