"""The scripts lean on private names, and nothing else notices when one of those moves."""

import importlib
import sys
from pathlib import Path
from unittest import mock

import pytest

from experiments import audit_simulations

SCRIPTS = sorted(path.stem for path in (Path(__file__).parent.parent / "experiments").glob("*.py"))
# lp-sparsemap exists only for Python 3.9.
LPSMAP = ["", ".ad3ext", ".ad3ext.sequence", ".ad3ext.tree", ".ad3qp", ".ad3qp.factor_graph"]


def test_the_scripts_are_found():
    assert {"benchmark", "lp_sparsemap_peer"} <= set(SCRIPTS)


@pytest.mark.parametrize("name", SCRIPTS)
def test_a_script_imports(name, monkeypatch):
    for module in LPSMAP:
        monkeypatch.setitem(sys.modules, f"lpsmap{module}", mock.Mock())
    monkeypatch.setitem(sys.modules, "synjax", mock.Mock())
    importlib.import_module(f"experiments.{name}")


@pytest.mark.parametrize("guesses", [0.0, 0.3])
def test_the_audit_tells_simulated_guessers_from_sound_models(guesses):
    cases = list(audit_simulations.cases(guesses))
    found = [audit_simulations.simulate(case, seed) for seed, case in enumerate(cases * 2)]
    share = sum(any(each.flagged for each in findings) for findings in found) / len(found)
    assert share >= 0.9 if guesses else share <= 0.05
