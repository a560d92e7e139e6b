"""The `cvljax` command."""

import argparse
import contextlib
import inspect
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import jax

from cvljax import __version__, _flags
from cvljax._errors import InputError
from cvljax._importing import import_named
from cvljax._run_folder import RunFolder
from cvljax._terminal import say

if TYPE_CHECKING:
    from cvljax.train import Task

__all__ = ["main"]

# The trainer and the tasks are imported late: `--help` stays quick, and a user's module may
# make arrays, after which the number of CPU devices is fixed.

_TASK_HELP = (
    "vqa, sentiment, image, eqa, signal-game, semisup-vae, bit-vae, tree-sentiment, tree-nli, "
    "tree-dictionary, parse, or your own as my_module:MyTask"
)


def main(arguments: Sequence[str] | None = None) -> int:
    """Run a command and return its exit status: 2 for bad input, 1 if training diverged."""
    arguments = list(sys.argv[1:] if arguments is None else arguments)
    try:
        if arguments[1:] and arguments[0] in _BY_TASK and not arguments[1].startswith("-"):
            _BY_TASK[arguments[0]](arguments[0], arguments[1], arguments[2:])
        else:
            _run_fixed(_parser(), arguments)
    except (InputError, OSError) as error:
        say(f"cvljax: {error}")
        return 2
    except FloatingPointError as error:
        say(f"cvljax: {error}")
        return 1
    except KeyboardInterrupt as stop:
        say(f"cvljax: {stop}" if stop.args else "cvljax: Stopped.")
        return 128 + int(getattr(stop, "signal_number", 2))
    return 0


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        "cvljax", description="Sparse marginalization and counterfactual learning in JAX."
    )
    parser.add_argument("--version", action="version", version=__version__)
    commands = parser.add_subparsers(dest="command", required=True)
    for name, purpose in {
        "train": "train one method, or resume it",
        "compare": "train several methods over several seeds",
    }.items():
        epilog = f"`cvljax {name} TASK --help` lists the flags, which follow the task."
        command = commands.add_parser(name, help=purpose, description=purpose, epilog=epilog)
        command.add_argument("task", metavar="TASK", help=_TASK_HELP)
    purpose = "score a run's chosen weights"
    evaluate = commands.add_parser("evaluate", help=purpose, description=purpose)
    evaluate.add_argument("run", metavar="RUN", type=Path, help="a run folder")
    evaluate.add_argument("--data", type=Path, help="other data; by default what the run read")
    evaluate.add_argument("--images", type=Path, help="vqa: where the images are now")
    evaluate.add_argument("--weights", type=Path, help="where the ResNet's weights are now")
    evaluate.add_argument("--parses", type=Path, help="parsed: the parses or the parser to use")
    evaluate.add_argument("--descriptions", type=Path, help="tree-dictionary: a file to score too")
    evaluate.add_argument("--edits", type=Path, help="sentiment: edited texts to score too")
    evaluate.add_argument("--simulator", help="eqa: my_module:make, for the closed loop")
    evaluate.add_argument("--devices", type=int, help="how many devices share each batch")
    evaluate.add_argument("--json", action="store_true", help="print JSON, shaped like result.json")
    for name, purpose in {
        "predict": "apply a run's model to new input",
        "explain": "write a page on why a run's model answers as it does",
    }.items():
        epilog = f"`cvljax {name} RUN --help` lists the flags, which follow the run."
        command = commands.add_parser(name, help=purpose, description=purpose, epilog=epilog)
        command.add_argument("run", metavar="RUN", help="a run folder")
    purpose = "split VQA data so that each type of question has other answers in test"
    split = commands.add_parser("split", help=purpose, description=purpose)
    split.add_argument("data", metavar="DATA", type=Path, help="a folder of questions and answers")
    split.add_argument("--out", type=Path, required=True, help="a new folder for the two sides")
    split.add_argument("--share", type=float, default=1 / 3, help="the test side's; a third")
    split.add_argument("--seed", type=int, default=0, help="chooses among the possible splits")
    return parser


def _make_devices(count: int | None) -> None:
    # If JAX has started already, the trainer reports any shortfall.
    if count is not None and count > 0:
        with contextlib.suppress(RuntimeError):
            jax.config.update("jax_num_cpu_devices", count)


def _find_task(name: str) -> "type[Task]":
    from cvljax.tasks import TASKS
    from cvljax.train import Task

    if name in TASKS:
        return TASKS[name]
    module, _, attribute = name.partition(":")
    if not attribute:
        raise InputError(f"There is no task {name!r}. Choose {_TASK_HELP}.")
    found = import_named(name, "task")
    if not (isinstance(found, type) and issubclass(found, Task)):
        raise InputError(f"{module} has no subclass of cvljax.train.Task named {attribute}.")
    if inspect.isabstract(found):
        raise InputError(f"{name} must define {', '.join(sorted(found.__abstractmethods__))}.")
    return found


def _run_task(command: str, name: str, arguments: list[str]) -> None:
    # These flags decide what the other flags' defaults are.
    early = argparse.ArgumentParser(f"cvljax {command}", add_help=False, allow_abbrev=False)
    early.add_argument("--preset", default="cpu")
    early.add_argument("--method", default="")
    early.add_argument("--devices", type=int)
    known, _ = early.parse_known_args(arguments)
    _make_devices(known.devices)
    kind = _find_task(name)

    from cvljax import report, train

    summary = (inspect.getdoc(kind) or "").partition("\n")[0]
    description = f"{summary}\n\nMethods: {', '.join(kind.methods)}."

    def parse(options: _flags.Options, method: str) -> "tuple[_flags.Options, Task]":
        task = kind.from_preset(known.preset, method=method)
        return _flags.parse(f"cvljax {command} {name}", description, options, task, arguments)

    if command == "train":
        one, task = parse(_flags.Train(), known.method)
        out = one.out or _default_folder(task, one, f"{task.method}-seed{one.seed}")
        train.fit(task, out, seed=one.seed, **_shared(one))
        report.print_summary(report.summarize([out]))
    else:
        if known.method:
            raise InputError("compare takes --methods, not --method.")
        many, task = parse(_flags.Compare(), "")
        tasks = [parse(_flags.Compare(), method)[1] for method in many.methods or kind.methods]
        tasks = tasks if many.methods else _applicable(tasks, many.data)
        out = many.out or _default_folder(task, many, "compare")
        report.print_summary(train.compare(tasks, out, seeds=many.seeds, **_shared(many)))
    print(f"Report: {out / 'report.html'}")


def _applicable(tasks: "list[Task]", data: Path | None) -> "list[Task]":
    kept = []
    for task in tasks:
        try:
            task.check(data and data.expanduser())
            kept.append(task)
        except InputError as error:
            say(f"Leaving out {task.method}. {error}")
    # If no method suits, the trainer says why.
    return kept or tasks


def _shared(options: _flags.Common) -> dict[str, Any]:
    names = ("data", "devices", "log_every", "checkpoint_every")
    return {"verbose": not options.quiet, **{name: getattr(options, name) for name in names}}


def _default_folder(task: "Task", options: _flags.Common, ending: str) -> Path:
    source = "generated" if options.data is None else options.data.resolve().name
    preset = [] if options.preset == "cpu" else [options.preset]
    return Path("runs") / "-".join([task.name, source, *preset, ending])


def _task_of(run: Path) -> "type[Task]":
    config = RunFolder(run).config()

    from cvljax.tasks import TASKS

    if config["class"].startswith("__main__:"):
        raise InputError(
            f"The task of {run} was defined in a script or notebook. "
            "Use the functions of cvljax.train there."
        )
    ours = config["class"].startswith("cvljax.") and config["task"] in TASKS
    return _find_task(config["task"] if ours else config["class"])


def _query_run(command: str, run: str, arguments: list[str]) -> None:
    kind = _task_of(Path(run))

    from cvljax import _run_commands

    getattr(_run_commands, command)(kind, Path(run), arguments)


def _run_fixed(parser: argparse.ArgumentParser, arguments: list[str]) -> None:
    """The commands whose flags do not depend on a task."""
    if arguments[:1] and arguments[0] in _BY_TASK and not {"-h", "--help"} & set(arguments):
        first = "TASK" if _BY_TASK[arguments[0]] is _run_task else "RUN"
        parser.error(f"{first} must come first: cvljax {arguments[0]} {first} [flags]")
    options = parser.parse_args(arguments)
    if options.command == "split":
        from cvljax.tasks import split_by_priors

        sizes = split_by_priors(options.data, options.out, share=options.share, seed=options.seed)
        print(f"Wrote {sizes['train']:,} train and {sizes['test']:,} test questions.")
        print(f"Plot: {options.out / 'priors.svg'}")
        return
    _make_devices(options.devices)
    kind = _task_of(options.run)

    from cvljax import _run_commands

    _run_commands.evaluate(kind, options)


_BY_TASK = {"train": _run_task, "compare": _run_task, "predict": _query_run, "explain": _query_run}
