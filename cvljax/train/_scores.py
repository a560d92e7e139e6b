"""What a run's result says of its chosen weights."""

from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

from cvljax.report._audit import Audit, survival_table
from cvljax.train import _hosts
from cvljax.train._advice import advice
from cvljax.train._batches import Loaded
from cvljax.train._steps import Stepper, Weights
from cvljax.train._task import Split, Trained

T = TypeVar("T")

WORST_GROUP = "accuracy_worst_group"
# An example takes nine requests, so about 2,000 get all their replacements.
_BUDGET = 18_000


def _on_host(stepper: Stepper, weights: Weights, act: Callable[[Any], T]) -> T:
    def here() -> T:
        return act(stepper.model(_hosts.own_copy(weights)))

    return _hosts.on_first(here) if stepper.mesh.is_multi_process else here()


def worst_group(stepper: Stepper, weights: Weights, split: Split) -> dict[str, Any] | None:
    rows = _on_host(stepper, weights, lambda model: stepper.task.score_groups(model, split))
    return dict(min(rows, key=lambda row: (row["accuracy"], -row["examples"]))) if rows else None


def score(stepper: Stepper, weights: Weights, data: Loaded, seed: int) -> dict[str, Any]:
    """The result's `metrics`, `counts` and `worst_groups`. Every process calls it."""

    def measure(split: Split) -> dict[str, float]:
        def here(model: Any) -> dict[str, float]:
            return {name: float(x) for name, x in stepper.task.measure(model, split).items()}

        return _on_host(stepper, weights, here)

    found: dict[str, Any] = {"metrics": {}, "counts": {}, "worst_groups": {}}
    for name, split in data.splits.items():
        if name == "train":
            continue
        means = stepper.means(weights, split, seed, data.assessed.get(name, 0))
        metrics, counts = means.values() | measure(split), means.counts()
        if worst := worst_group(stepper, weights, split):
            found["worst_groups"][name] = worst
            metrics[WORST_GROUP], counts[WORST_GROUP] = worst["accuracy"], worst["examples"]
        found["metrics"][name] = metrics
        others = {metric: count for metric, count in counts.items() if count != len(split)}
        found["counts"][name] = {"examples": len(split), **others}
    return found


def examine(
    stepper: Stepper, model: Any, data: Loaded, run: Path
) -> tuple[dict[str, Any], Audit | None]:
    """The result's `tables`, `audit` and `advice`, and the audit in full."""
    task, audit = stepper.task, None
    found: dict[str, Any] = {"tables": dict(task.tables(model, data.splits))}
    held_out = [name for name in data.splits if name != "train"]
    # People act on the audit, so it keeps to val wherever there is one.
    name = "val" if "val" in held_out else held_out[0]
    if task.audits_itself:
        trained = Trained(model, data.info, data.path)
        audit = task.audit(trained, data.splits, names=[name], budget=_BUDGET)
    if audit is not None:
        found["tables"] |= survival_table(audit)
        found["audit"] = {"split": name, "verdict": audit.verdict, "findings": audit.findings}
    return {**found, "advice": advice(task, audit, run, data.path)}, audit
