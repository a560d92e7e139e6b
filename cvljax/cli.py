"""The `cvljax` command."""

import argparse
import inspect
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import jax

from cvljax import __version__, _data_commands, _flags, _startup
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
    _data_commands.add_commands(commands)
    return parser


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
    # These flags decide the others' defaults, or must act before a task's module is imported.
    early = argparse.ArgumentParser(f"cvljax {command}", add_help=False, allow_abbrev=False)
    early.add_argument("--preset", default="cpu")
    early.add_argument("--method", default="")
    early.add_argument("--devices", type=int)
    early.add_argument("--coordinator")
    early.add_argument("--processes", type=int)
    early.add_argument("--process-index", "--process_index", type=int)
    known, _ = early.parse_known_args(arguments)
    _startup.make_devices(known.devices)
    if not {"-h", "--help"} & set(arguments):
        _startup.keep_compilations()
        _startup.join_processes(known.coordinator, known.processes, known.process_index)
    kind = _find_task(name)

    from cvljax import report, train
    from cvljax.report._summary import summarize_results

    purpose = (inspect.getdoc(kind) or "").partition("\n")[0]
    description = f"{purpose}\n\nMethods: {', '.join(kind.methods)}."

    def parse(options: _flags.Options, method: str) -> "tuple[_flags.Options, Task]":
        task = kind.from_preset(known.preset, method=method)
        return _flags.parse(f"cvljax {command} {name}", description, options, task, arguments)

    if command == "train":
        one, task = parse(_flags.Train(), known.method)
        out = one.out or _default_folder(task, one, f"{task.method}-seed{one.seed}")
        summary = summarize_results(
            [train.fit(task, out, seed=one.seed, profile=one.profile, **_shared(one))]
        )
    else:
        if known.method:
            raise InputError("compare takes --methods, not --method.")
        many, task = parse(_flags.Compare(), "")
        tasks = [parse(_flags.Compare(), method)[1] for method in many.methods or kind.methods]
        tasks = tasks if many.methods else _applicable(tasks, many.data)
        out = many.out or _default_folder(task, many, "compare")
        summary = train.compare(tasks, out, seeds=many.seeds, **_shared(many))
    if jax.process_index() == 0:
        report.print_summary(summary)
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
    _startup.keep_compilations()
    kind = _task_of(Path(run))

    from cvljax import _run_commands

    getattr(_run_commands, command)(kind, Path(run), arguments)


def _run_fixed(parser: argparse.ArgumentParser, arguments: list[str]) -> None:
    """The commands whose flags do not depend on a task."""
    if arguments[:1] and arguments[0] in _BY_TASK and not {"-h", "--help"} & set(arguments):
        first = "TASK" if _BY_TASK[arguments[0]] is _run_task else "RUN"
        parser.error(f"{first} must come first: cvljax {arguments[0]} {first} [flags]")
    options = parser.parse_args(arguments)
    if "act" in options:
        options.act(options)
        return
    _startup.make_devices(options.devices)
    _startup.keep_compilations()
    kind = _task_of(options.run)

    from cvljax import _run_commands

    _run_commands.evaluate(kind, options)


_BY_TASK = {"train": _run_task, "compare": _run_task, "predict": _query_run, "explain": _query_run}
