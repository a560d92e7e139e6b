import base64
import re
from xml.etree import ElementTree

import pytest

from cvljax._io.run_folder import RunFolder
from cvljax.report import print_summary, summarize, write_report
from cvljax.train import InputError

ODD = "<script>[/b]$x_{$"


def finished_run(path, method, seed, loss):
    path.mkdir()
    run, head = RunFolder(path), {"task": ODD, "method": method, "seed": seed, "steps": 2}
    data = {"path": ODD, "examples": {"val": 1}, "notes": [ODD]}
    run.write("config", {**head, "class": "", "settings": {"x": ODD}, "data": data})
    run.write("result", {**head, "selected_step": 2, "metrics": {"val": {"loss": loss}}})
    run.log({"step": 2, "split": "val", "seconds": 0, "loss": loss})
    return path


def test_the_page_is_self_contained_and_text_stays_text(tmp_path, capsys):
    specs = [(ODD, 0, 1.0), (ODD, 1, 3.0), ("b", 0, float("nan"))]
    runs = [finished_run(tmp_path / str(i), *spec) for i, spec in enumerate(specs)]
    write_report(runs, tmp_path / "report.html")
    page = (tmp_path / "report.html").read_text("utf-8")
    assert "2.000 ± 1.414" in page
    assert "not finite" in page
    assert "<script" not in page
    assert "&lt;script&gt;" in page
    (address,) = re.findall(r'(?:src|href)="([^"]*)"', page)
    plot = ElementTree.fromstring(
        base64.b64decode(address.removeprefix("data:image/svg+xml;base64,"))
    )
    assert ODD in list(plot.itertext())
    print_summary(summarize(runs))
    assert ODD in capsys.readouterr().out


def test_one_seed_is_not_counted_twice(tmp_path):
    with pytest.raises(InputError, match="different seeds"):
        summarize([finished_run(tmp_path / "a", "m", 0, 1.0)] * 2)
