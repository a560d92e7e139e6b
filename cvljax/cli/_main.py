"""Choosing the command, and running those that train."""

import argparse
import functools
import inspect
import re
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from cvljax import __version__
from cvljax._io.errors import InputError
from cvljax._io.importing import import_named
from cvljax._io.run_folder import RunFolder
from cvljax._io.terminal import say
from cvljax.cli import _data_commands, _flags, _startup

if TYPE_CHECKING:
    from cvljax.train import Task

# The trainer and the tasks are imported late: `--help` stays quick, and a user's module may
# make arrays, after which the number of CPU devices is fixed.

_OWN_TASK = "your own as my_module:MyTask"
_PURPOSES = {
    "train": "train one method, or resume it",
    "compare": "train several methods over several seeds",
    "evaluate": "score a run's chosen weights",
    "predict": "apply a run's model to new input",
    "explain": "write a page on why a run's model answers as it does",
    "audit": "check a run, or any model's function, for shortcuts",
}
_TRAINING = ("train", "compare")


def main(arguments: Sequence[str] | None = None) -> int:
    """Run a command and return its exit status: 2 for bad input, 1 if training diverged."""
    arguments = list(sys.argv[1:] if arguments is None else arguments)
    try:
        command, subject = [*arguments, "-", "-"][:2]
        if command in _PURPOSES and not subject.startswith("-"):
            (_run_task if command in _TRAINING else _use_run)(command, subject, arguments[2:])
        else:
            _run_fixed(command, arguments)
    except (InputError, OSError) as error:
        _complain(str(error), error)
        return 2
    except FloatingPointError as error:
        say(f"cvljax: {error}")
        return 1
    except KeyboardInterrupt as stop:
        _complain(str(stop) or "Stopped.", stop)
        return 128 + int(getattr(stop, "signal_number", 2))
    return 0


def _complain(message: str, error: BaseException) -> None:
    say("\n".join([f"cvljax: {message}", *getattr(error, "__notes__", ())]))


def _first_line(kind: type) -> str:
    return (inspect.getdoc(kind) or "").partition("\n")[0]


def _list_tasks() -> str:
    from cvljax.tasks import TASKS

    return "tasks:\n" + "".join(f"  {name:17}{_first_line(kind)}\n" for name, kind in TASKS.items())


def _parser(asked: str) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        "cvljax", description="Sparse marginalization and counterfactual learning in JAX."
    )
    parser.add_argument("--version", action="version", version=__version__)
    commands = parser.add_subparsers(dest="command", required=True)
    for name, purpose in _PURPOSES.items():
        subject = "TASK" if name in _TRAINING else "RUN"
        tasks = _list_tasks() + "\n" if name == asked and name in _TRAINING else ""
        command = commands.add_parser(
            name,
            help=purpose,
            description=purpose,
            epilog=f"{tasks}`cvljax {name} {subject} --help` lists the flags, which follow it.",
            formatter_class=argparse.RawDescriptionHelpFormatter,
        )
        meaning = f"one of those below, or {_OWN_TASK}" if name in _TRAINING else "a run folder"
        if name == "audit":
            meaning += ", or my_module:function, from lists of questions and images to answers"
        command.add_argument("subject", metavar=subject, help=meaning)
    _data_commands.add_commands(commands)
    return parser


def _find_task(name: str) -> "type[Task]":
    from cvljax.tasks import TASKS
    from cvljax.train import Task

    if name in TASKS:
        return TASKS[name]
    module, _, attribute = name.partition(":")
    if not attribute:
        raise InputError(f"There is no task {name!r}. Choose {', '.join(TASKS)}, or {_OWN_TASK}.")
    found = import_named(name, "task")
    if not (isinstance(found, type) and issubclass(found, Task)):
        raise InputError(f"{module} has no subclass of cvljax.train.Task named {attribute}.")
    if inspect.isabstract(found):
        raise InputError(f"{name} must define {', '.join(sorted(found.__abstractmethods__))}.")
    return found


def _make_devices(arguments: list[str]) -> None:
    early = argparse.ArgumentParser("cvljax", add_help=False, allow_abbrev=False)
    early.add_argument("--devices", type=int)
    _startup.make_devices(early.parse_known_args(arguments)[0].devices)


def _run_task(command: str, name: str, arguments: list[str]) -> None:
    # These flags decide the others' defaults, or must act before a task's module is imported.
    early = argparse.ArgumentParser(f"cvljax {command}", add_help=False, allow_abbrev=False)
    early.add_argument("--preset", default="cpu")
    early.add_argument("--method", default="")
    early.add_argument("--coordinator")
    early.add_argument("--processes", type=int)
    early.add_argument("--process-index", "--process_index", type=int)
    known, _ = early.parse_known_args(arguments)
    _make_devices(arguments)
    if not {"-h", "--help"} & set(arguments):
        _startup.keep_compilations()
        _startup.join_processes(known.coordinator, known.processes, known.process_index)
    kind = _find_task(name)

    from cvljax import train
    from cvljax.cli import _settings
    from cvljax.report._text import print_comparison, print_result
    from cvljax.train._compare import run_folders
    from cvljax.train._hosts import is_first

    arguments, given = _settings.join_data_flags(kind, arguments), _settings.named_in(arguments)
    width = max(map(len, kind.methods)) + 2
    methods = (f"  {x:{width}}{kind.method_help.get(x, '')}".rstrip() for x in kind.methods)
    description = "\n".join([_first_line(kind), "", "Methods:", *methods])

    def parse(options: _flags.Options, method: str) -> "tuple[_flags.Options, Task]":
        task = kind.from_preset(known.preset, method=method)
        return _flags.parse(f"cvljax {command} {name}", description, options, task, arguments)

    if command == "train":
        one, task = parse(_flags.Train(), known.method)
        out = one.out or _default_folder(task, one, f"{task.method}-seed{one.seed}")
        task = _settings.resumed(task, one.preset, given, [RunFolder(out.expanduser())])
        _settings.warn_of_ignored(kind, [task.method], given)
        result = train.fit(task, out, seed=one.seed, profile=one.profile, **_shared(one))
        show = functools.partial(print_result, out, *_with_groups(task, out, one, result))
    else:
        if known.method:
            raise InputError("compare takes --methods, not --method.")
        many, task = parse(_flags.Compare(), "")
        tasks = [parse(_flags.Compare(), method)[1] for method in many.methods or kind.methods]
        tasks = tasks if many.methods else _applicable(tasks, many.data)
        out = many.out or _default_folder(task, many, "compare")
        for place, task in enumerate(tasks):
            runs = run_folders(out.expanduser(), task.method, many.seeds)
            tasks[place] = _settings.resumed(task, many.preset, {"method", *given}, runs)
        _settings.warn_of_ignored(kind, [task.method for task in tasks], given)
        train.compare(tasks, out, seeds=many.seeds, **_shared(many))
        runs = [run for x in tasks for run in run_folders(out.expanduser(), x.method, many.seeds)]
        show = functools.partial(print_comparison, runs)
    if is_first():
        show()
        print(f"\nReport: {out / 'report.html'}")


def _with_groups(
    task: "Task", out: Path, options: _flags.Common, result: dict[str, Any]
) -> tuple[dict[str, Any], dict[str, Any]]:
    """With the tables of --group-by. A run that had finished without them is scored again."""
    from cvljax import train
    from cvljax.tasks._data_settings import GroupSettings
    from cvljax.tasks._groups import group_title

    titles = list(map(group_title, task.group_by)) if isinstance(task, GroupSettings) else []
    if not set(titles) <= set(result["tables"]):
        result = train.evaluate(
            type(task), out, data=options.data, devices=options.devices, verbose=False
        )
    return result, {title: result["tables"][title] for title in titles}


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
    # A TFDS set's own folder is named for its version.
    names = ["generated"] if options.data is None else options.data.resolve().parts
    source = next(name for name in reversed(names) if not re.fullmatch(r"\d+\.\d+\.\d+", name))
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


def _use_run(command: str, run: str, arguments: list[str]) -> None:
    if command == "audit" and ":" in run and not Path(run).exists():
        from cvljax.cli._audit_command import audit_function

        audit_function(run, arguments)
        return
    _make_devices(arguments)
    kind = _task_of(Path(run))
    _startup.keep_compilations()

    from cvljax.cli import _run_commands

    getattr(_run_commands, command)(kind, Path(run), arguments)


def _run_fixed(command: str, arguments: list[str]) -> None:
    """Help, and the commands whose flags do not depend on a task."""
    parser = _parser(command)
    if command in _PURPOSES and not {"-h", "--help"} & set(arguments):
        first = "TASK" if command in _TRAINING else "RUN"
        parser.error(f"{first} must come first: cvljax {command} {first} [flags]")
    options = parser.parse_args(arguments)
    options.act(options)
