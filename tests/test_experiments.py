"""The scripts lean on private names, and nothing else notices when one of those moves."""

import importlib
import sys
from pathlib import Path
from unittest import mock

import jax
import numpy as np
import pytest

from cvljax import counterfactual as cf
from experiments import audit_simulations
from experiments._reading import Reading, uncounted_state
from tests.helpers import close, normal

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


W, PAIR = normal(0, 3), normal(1, 2, 3)


def step_of(objective, state):
    loss = cf.make_loss(
        lambda w, x: {"x": x}, lambda w, inputs, x: jax.nn.log_sigmoid(inputs["x"] @ w), objective
    )
    return jax.jit(jax.value_and_grad(loss, has_aux=True))(W, state, jax.random.key(0), PAIR)


@pytest.mark.wide
def test_the_studys_plain_reading_is_the_librarys_objective():
    shared = {"ordinary_steps": 0, "steps": 1, "lr": 0.1}
    found = step_of(Reading(window=1.0, **shared), uncounted_state(0.1))
    expected = step_of(cf.Counterfactual(**shared), cf.init_state(cf.BetaPosterior(window=1.0)))
    close(tuple(jax.tree.leaves(found)), tuple(jax.tree.leaves(expected)))


@pytest.mark.wide
def test_the_other_readings_follow_their_formulas():
    changes = {"loss_on": "mixed", "counts": "mixed", "weight_gradient": True, "floor": 0.3}
    reading = Reading(ordinary_steps=0, variance_penalty=0.5, **changes)
    (value, (state, info)), grads = step_of(reading, uncounted_state(2.0))
    u = np.asarray(info.u["x"])[:, None]
    mixed = u * PAIR + (1 - u) * PAIR[::-1]

    def expected(w):
        weights = jax.nn.sigmoid(PAIR @ w) / jax.nn.sigmoid(mixed @ W)
        each = -weights * jax.nn.log_sigmoid(mixed @ w)
        return each.mean() + 0.5 * each.std(ddof=1)

    assert 0.3 <= u.min() < 1
    close((value, grads), jax.value_and_grad(expected)(W), atol=1e-5)
    close(state.posterior.correct, np.sum(mixed @ W > 0))
