"""One training loop for every task: devices, checkpoints, logs and comparisons."""

from cvljax._io.errors import InputError
from cvljax.train._compare import compare
from cvljax.train._evaluate import Run, audit, evaluate, explain, load_model, load_run, predict
from cvljax.train._fit import fit
from cvljax.train._loop import Diverged, Interrupted
from cvljax.train._task import Advice, Data, Histogram, Output, Split, Step, Task, Trained

__all__ = [
    "Advice",
    "Data",
    "Diverged",
    "Histogram",
    "InputError",
    "Interrupted",
    "Output",
    "Run",
    "Split",
    "Step",
    "Task",
    "Trained",
    "audit",
    "compare",
    "evaluate",
    "explain",
    "fit",
    "load_model",
    "load_run",
    "predict",
]
