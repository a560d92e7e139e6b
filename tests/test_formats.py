"""What format 1 stored must open in every release. The archive is never written again."""

import json
import zipfile
from pathlib import Path

import pytest

from cvljax import report, train
from cvljax._io.run_folder import RunFolder
from cvljax.tasks import VQA
from cvljax.train._config import stored_task
from tests.helpers import close
from tests.runs import log
from tests.samples import SAMPLES


@pytest.fixture
def stored(tmp_path):
    with zipfile.ZipFile(Path(__file__).parent / "fixtures" / "format-1.zip") as archive:
        archive.extractall(tmp_path)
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
