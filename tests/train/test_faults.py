"""After any fault, the resumed run ends exactly as an unbroken one."""

import errno
import resource
import shutil
import signal

import chex
import pytest

from cvljax import train
from cvljax._io.run_folder import RunFolder
from cvljax.train import InputError
from cvljax.train._saving.checkpoints import Checkpoints
from tests.runs import finish, fit, log, snapshot, start, weights
from tests.toy import Killed, Toy


@pytest.fixture(scope="module")
def unbroken(tmp_path_factory):
    run = tmp_path_factory.mktemp("unbroken")
    fit(Toy(), run)
    return run


def assert_resumes(run, unbroken, kind=Toy):
    assert fit(kind(), run)["metrics"] == RunFolder(unbroken).result()["metrics"]
    assert log(run) == log(unbroken)
    chex.assert_trees_all_equal(weights(kind, run), weights(Toy, unbroken))
    assert not list(run.glob("checkpoints/.*"))


def swap_weights(folder):
    """Orbax finds nothing wrong with this."""
    shutil.rmtree(folder / "last")
    shutil.copytree(folder.with_name("8") / "last", folder / "last")


def change_step(folder):
    path = folder / "position.json"
    path.write_text(path.read_text().replace('"step": 12', '"step": 11'))


DAMAGE = {
    "emptied": lambda folder: [path.write_bytes(b"") for path in snapshot(folder)],
    "no optimiser": lambda folder: shutil.rmtree(folder / "training"),
    "other step": change_step,
    "other weights": swap_weights,
}


@pytest.mark.wide
@pytest.mark.parametrize("damage", DAMAGE)
def test_a_damaged_newest_checkpoint(unbroken, tmp_path, capsys, damage):
    run = shutil.copytree(unbroken, tmp_path / "run")
    DAMAGE[damage](run / "checkpoints" / "12")
    assert_resumes(run, unbroken)
    assert "12 is damaged" in capsys.readouterr().err
    assert (run / "checkpoints" / "damaged-12-1").is_dir()


def test_with_no_good_checkpoint_nothing_is_touched(unbroken, tmp_path):
    run = shutil.copytree(unbroken, tmp_path / "run")
    DAMAGE["emptied"](run / "checkpoints")
    before = {path.name: content for path, content in snapshot(run).items()}
    with pytest.raises(InputError, match=r"(?s)12 is damaged.*8 is damaged.*To start again"):
        fit(Toy(), run)
    assert (run / "metrics.jsonl").read_bytes() == before["metrics.jsonl"]
    assert sorted(path.name for path in (run / "checkpoints").iterdir()) == ["12", "8"]


def test_a_disk_that_fills_during_a_checkpoint(unbroken, tmp_path, monkeypatch):
    write, limits = Checkpoints.write, resource.getrlimit(resource.RLIMIT_FSIZE)

    def with_little_room(self, checkpoint):
        # The kernel then refuses the write, as it does on a full disk.
        if checkpoint.position.step == 8:
            resource.setrlimit(resource.RLIMIT_FSIZE, (700, limits[1]))
        try:
            write(self, checkpoint)
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, limits)

    with monkeypatch.context() as patch:
        patch.setattr(Checkpoints, "write", with_little_room)
        with pytest.raises(OSError, match=r"cannot be written.*checkpoints.4\. Mend"):
            fit(Toy(), tmp_path)
    assert_resumes(tmp_path, unbroken)


def test_a_disk_that_fills_in_the_middle_of_a_row(unbroken, tmp_path, monkeypatch):
    write = RunFolder.log

    def half(self, row):
        if row["step"] < 9:
            return write(self, row)
        with (self.path / "metrics.jsonl").open("a") as file:
            file.write('{"step": ')
        raise OSError(errno.ENOSPC, "No space left on device")

    with monkeypatch.context() as patch:
        patch.setattr(RunFolder, "log", half)
        with pytest.raises(OSError, match=r"disk is full.*checkpoints.8\."):
            fit(Toy(), tmp_path)
    assert train.evaluate(Toy, tmp_path, devices=1)["steps"] == 8
    assert_resumes(tmp_path, unbroken)


def test_a_folder_in_use_is_refused(unbroken):
    before = snapshot(unbroken)
    with RunFolder(unbroken).lock(), pytest.raises(InputError, match="Another process"):
        fit(Toy(steps=20), unbroken)
    assert snapshot(unbroken) == before


@pytest.mark.slow
def test_a_second_process_is_refused(tmp_path):
    with RunFolder(tmp_path).lock():
        status, output = finish(start("tests.toy:Toy", tmp_path))
    assert (status, "Another process is training" in output) == (2, True)
    assert not snapshot(tmp_path)


@pytest.mark.slow
def test_sigkill_before_each_file_gets_its_name(tmp_path):
    whole, kills = tmp_path / "whole", 0
    assert finish(start("tests.toy:Toy", whole))[0] == 0
    # Each start gets a little further than the last, and then is killed.
    while status := finish(start("tests.toy:Killed", tmp_path / "run", TOY_RENAME=kills + 1))[0]:
        assert status == -signal.SIGKILL
        kills += 1
    assert kills > 5
    assert log(tmp_path / "run") == log(whole)
    chex.assert_trees_all_equal(weights(Killed, tmp_path / "run"), weights(Toy, whole))
