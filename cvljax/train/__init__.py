"""One training loop for every task: devices, checkpoints, logs and comparisons."""

from cvljax._io.errors import InputError
from cvljax.train._compare import compare
from cvljax.train._evaluate import evaluate, explain, load_model, predict
from cvljax.train._fit import fit
from cvljax.train._loop import Diverged, Interrupted
from cvljax.train._task import Data, Histogram, Output, Split, Step, Task, Trained

__all__ = [
    "Data",
    "Diverged",
    "Histogram",
    "InputError",
    "Interrupted",
    "Output",
    "Split",
    "Step",
    "Task",
    "Trained",
    "compare",
    "evaluate",
    "explain",
    "fit",
    "load_model",
    "predict",
]
