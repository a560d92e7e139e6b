"""What format 1 stored must open in every release. The archives are never written again."""

import json
import zipfile
from pathlib import Path

import jax
import pytest

from cvljax import report, train
from cvljax._io.run_folder import RunFolder
from cvljax.tasks import TASKS, VQA
from cvljax.train._batches import load
from cvljax.train._config import stored_task
from cvljax.train._steps import Stepper, leaf_name, make_mesh
from tests.helpers import close
from tests.runs import log, parsed
from tests.samples import SAMPLES


def unpack(name, folder):
    with zipfile.ZipFile(Path(__file__).parent / "fixtures" / name) as archive:
        archive.extractall(folder)


@pytest.fixture
def stored(tmp_path):
    unpack("format-1.zip", tmp_path)
    return tmp_path / "run", tmp_path / "prepared"


def test_the_prepared_set_is_whole(stored, tmp_path):
    sample = SAMPLES["vqa_features"]
    assert sample.read(stored[1]) == sample.read(sample.make(tmp_path / "raw"))


def test_the_run_scores_as_it_did_and_gets_a_report(stored):
    run, data = stored
    found = train.evaluate(VQA, run, data=data, devices=1)
    close(found["metrics"], RunFolder(run).result()["metrics"], atol=1e-4)
    report.write_report([run], run / "report.html")
    assert "Shortcut audit" in (run / "report.html").read_text("utf-8")


@pytest.mark.wide
def test_the_run_resumes_from_its_earlier_checkpoint(stored):
    run, data = stored
    before = log(run)
    (run / "checkpoints" / "6").rename(run / "lost")
    (run / "result.json").unlink()
    train.fit(stored_task(VQA, RunFolder(run)), run, data=data, devices=1, log_every=2)
    assert [row["step"] for row in log(run)] == [row["step"] for row in before]
    # Other versions of JAX may draw other noise, which six steps hardly feel.
    close(log(run)[-1]["loss"], before[-1]["loss"], rtol=0.02)


@pytest.mark.parametrize("name", ["config.json", "data.json"])
def test_a_newer_format_is_refused(stored, name):
    path = stored[0] / name
    path.write_text(json.dumps({**json.loads(path.read_text()), "format": 2}))
    with pytest.raises(train.InputError, match=r"format 2.*Upgrade cvljax"):
        train.evaluate(VQA, stored[0], data=stored[1])


@pytest.mark.parametrize("name", [name for name in TASKS if name != "attention-nli"])
def test_each_released_command_finds_the_settings_data_and_arrays_that_it_stored(
    name, tmp_path, monkeypatch
):
    """The archive has each run's config.json and data.json, and the shapes of its checkpoint."""
    unpack("format-1-tasks.zip", tmp_path)
    monkeypatch.chdir(tmp_path)
    released, run = json.loads(Path(f"{name}.json").read_text()), RunFolder(Path("runs", name))
    for sample in set(released["command"].split()) & set(SAMPLES):
        SAMPLES[sample].make(tmp_path / sample)
    (task,), data = parsed(released["command"]), run.config()["data"]
    assert task == stored_task(TASKS[name], run)
    assert load(task, data["path"]).fingerprint == data["fingerprint"]
    assert load(task, data["path"], run.info()).fingerprint == data["fingerprint"].split("+")[0]
    first_state = Stepper(task, run.info(), make_mesh(1))._first_state
    leaves = jax.tree.leaves_with_path(jax.eval_shape(first_state, jax.random.key(0), {}))
    assert {leaf_name(path): list(x.shape) for path, x in leaves} == released["shapes"]
