"""A checkpoint that is reported as saved can be restored."""

import errno
import gc
import os
import resource
import shutil
from pathlib import Path

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest

from cvljax import train
from cvljax.train._saving import folders
from cvljax.train._saving.checkpoints import (
    Checkpoint,
    Checkpoints,
    Position,
    from_arrays,
    to_arrays,
)
from cvljax.train._steps import make_mesh, replicate
from tests.runs import fit, log, snapshot
from tests.toy import Toy

ARRAYS = {"layer.kernel": np.arange(6, dtype=np.float32).reshape(2, 3)}


def write(folder, arrays=ARRAYS):
    Checkpoints(folder).write(Checkpoint(Position(1), {"last": arrays}))


def read(folder):
    return Checkpoints(folder).read(1, ("last",)).parts["last"]


@pytest.mark.parametrize(
    "name",
    ["lr[0.1]", "project [old]/run", "a*b?", "a**b", "5%20#1", "größe 大", "a\\b", "gs:", "\udcff"],
)
def test_any_path(tmp_path, monkeypatch, name):
    monkeypatch.chdir(tmp_path)
    write(Path(name))
    assert [path.name for path in tmp_path.iterdir()] == [Path(name).parts[0]]
    chex.assert_trees_all_equal(read(Path(name)), ARRAYS)
    chex.assert_trees_all_equal(read(Path(name).rename("moved")), ARRAYS)


def test_a_folder_that_an_earlier_release_left_unmerged(tmp_path, monkeypatch):
    folder = tmp_path / "lr[0.1]"
    with monkeypatch.context() as patch:
        patch.setattr(folders, "_is_plain", lambda folder: True)
        write(folder)
    # A later Orbax may merge it after all.
    (folder / "1/last/manifest.ocdbt").unlink(missing_ok=True)
    before = snapshot(folder)
    chex.assert_trees_all_equal(read(folder), ARRAYS)
    assert snapshot(folder) == before
    chex.assert_trees_all_equal(read(folder.rename(tmp_path / "moved")), ARRAYS)


def test_any_tree(tmp_path):
    names = ["", "/", "a/b", "..", ".zarray", "größe", "packed-0", "nothing-", "a.b", "a.b#2"]
    dtypes = [jnp.bfloat16, jnp.float16, jnp.float8_e4m3fn, jnp.int4, jnp.complex64, bool]
    tree = {
        **{name: np.float32(number) for number, name in enumerate(names, 1)},
        "a": {"b": np.float32(-1)},
        "empty": np.zeros((4, 0), np.float32),
        "scalars": [np.ones((), dtype) for dtype in dtypes],
        "vectors": [np.arange(3).astype(dtype) for dtype in dtypes],
        "key": np.array([1, 2], np.uint32),
    }
    like, placed = replicate((jax.tree.map(np.zeros_like, tree), tree), make_mesh(1))
    for each in (like, placed):
        each["key"] = jax.random.wrap_key_data(each["key"])
    write(tmp_path, to_arrays(placed))
    restored = from_arrays(read(tmp_path), like)
    restored["key"] = jax.random.key_data(restored["key"])

    def content(x):
        return x.shape, x.dtype, np.asarray(x).tobytes()

    assert jax.tree.map(content, restored) == jax.tree.map(content, tree)


def test_a_model_without_weights(tmp_path):
    write(tmp_path, {})
    assert read(tmp_path) == {}


def test_a_full_disk_is_one_error(tmp_path, caplog):
    noise = np.random.default_rng(0).random((30, 10_000))
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (30_000, limits[1]))
    try:
        with pytest.raises(OSError, match=os.strerror(errno.EFBIG)) as caught:
            write(tmp_path, {f"w{i}": row for i, row in enumerate(noise)})
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert caught.value.errno == errno.EFBIG
    del caught
    gc.collect()
    assert not caplog.records
    assert not list(tmp_path.iterdir())


def test_a_run_that_could_not_be_saved_is_refused_before_its_first_step(tmp_path, monkeypatch):
    save = folders.save

    def lossy(folder, arrays):
        packed = save(folder, arrays)
        shutil.rmtree(folder / "ocdbt.process_0")
        (folder / "manifest.ocdbt").unlink()
        return packed

    monkeypatch.setattr(folders, "save", lossy)
    with pytest.raises(OSError, match=r"cannot be read back.*no checkpoint yet"):
        fit(Toy(), tmp_path, log_every=1)
    assert log(tmp_path) == []


def test_a_run_under_an_odd_path(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    run = Path("s3:old [1] {x} 5%/lr[0.1]")
    fit(Toy(steps=4), run, profile=True)
    result = fit(Toy(steps=8), run)
    assert [row["step"] for row in log(run) if row["split"] == "val"] == [4, 8]
    assert train.evaluate(Toy, run, devices=1)["metrics"] == result["metrics"]
    assert list((run / "profile").rglob("perfetto_trace*"))
