import errno
import os
import shutil

import pytest
from PIL import Image

from cvljax.data._cache import cached
from tests.samples import SAMPLES, noise


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("CVLJAX_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache"


@pytest.mark.parametrize(
    ("name", "file"), [("cifar", "test_batch.bin"), ("episodes", "e3.npy"), ("class_folders", "")]
)
def test_a_change_is_noticed_though_size_and_date_stay(tmp_path, name, file):
    root = SAMPLES[name].make(tmp_path / "data")
    if not file:
        Image.fromarray(noise(0, 16, 16, 3)).save(root / (file := "dog/new.bmp"))
    before, status = SAMPLES[name].read(root), (root / file).stat()
    (root / file).write_bytes((root / file).read_bytes()[:-48] + bytes(48))
    os.utime(root / file, ns=(status.st_atime_ns, status.st_mtime_ns))
    assert SAMPLES[name].read(root)[0] != before[0]


@pytest.mark.parametrize("victim", ["features", "boxes", "index.json", "features.tsv"])
def test_a_cache_that_was_cut_short_is_made_again(tmp_path, cache, victim):
    sample = SAMPLES["vqa_features"]
    root = tmp_path / "data"
    shutil.make_archive(root / "all", "tar", sample.make(tmp_path / "loose"))
    expected, path = sample.read(root), next(cache.rglob(victim))
    whole = path.read_bytes()
    path.write_bytes(whole[:100])
    assert sample.read(root) == expected
    assert path.read_bytes() == whole


def test_a_half_written_cache_is_never_used(cache):
    def write(text, stop=False):
        def into(folder):
            folder.mkdir()
            (folder / "value").write_text(text)
            if stop:
                # A killed process clears nothing up.
                shutil.copytree(folder.parent, cache / "as killed")
                leftovers.append(folder.parent)
                raise KeyboardInterrupt

        return cached("kind", ["stamp"], into, lambda folder: (folder / "value").read_text())

    leftovers = []
    with pytest.raises(KeyboardInterrupt):
        write("ha", stop=True)
    (cache / "as killed").rename(leftovers[0])
    assert write("whole") == write("not needed") == "whole"
    assert not leftovers[0].exists()


def test_a_full_disk_names_the_cache(cache):
    def write(folder):
        folder.mkdir()
        raise OSError(errno.ENOSPC, "No space left on device")

    with pytest.raises(OSError, match=r"cache cannot be written: the disk is full.*CVLJAX_CACHE"):
        cached("pixels", [], write, os.listdir)
    assert not [path for path in (cache / "pixels").iterdir() if path.is_dir()]
