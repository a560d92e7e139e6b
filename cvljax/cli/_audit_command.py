"""`cvljax audit MODULE:FUNCTION`."""

import dataclasses
import hashlib
import inspect
import json
import traceback
from collections.abc import Callable
from pathlib import Path
from typing import Any

from cvljax._io.errors import InputError, first_line
from cvljax._io.importing import import_named
from cvljax._io.terminal import say
from cvljax.audit import Audit, _files, _model
from cvljax.cli import _flags
from cvljax.data import Selection, open_data


@dataclasses.dataclass(frozen=True, kw_only=True)
class Function:
    images: Path | None = None
    """A folder or zip with the images, if they are not under --data."""
    inputs: tuple[str, ...] = ()
    """Columns of text to pass in place of questions and images, such as premise hypothesis."""
    where: tuple[str, ...] = ()
    """Keep only a table's records that match each COLUMN=VALUE."""
    columns: tuple[str, ...] = ()
    """The columns that have no usual name, as ROLE=COLUMN, such as answer=truth."""
    group_by: tuple[str, ...] = ()
    """Further columns, by each of whose values there is a verdict."""
    batch: int = _model.BATCH
    """The most inputs per call."""
    partners: int = _model.PARTNERS
    """Replacements per example and input."""
    fresh: bool = False
    """Use no saved answer. Pass it when the model's weights have changed."""

    def __post_init__(self) -> None:
        if min(self.batch, self.partners) < 1:
            raise InputError("batch and partners must be positive.")


def _failure(name: str, error: Exception, asked: str = "") -> InputError:
    """The user's own exception in a few lines, with the place in their code."""
    frames = traceback.extract_tb(error.__traceback__)
    module = name.partition(":")[0].rpartition(".")[2]
    own = [each for each in frames if Path(each.filename).stem == module]
    places = "".join(f"\n  {x.filename}, line {x.lineno}: {x.line}" for x in own[-3:])
    return InputError(f"{name} raised {type(error).__name__}{asked}: {first_line(error)}{places}")


def _find(name: str, count: int) -> tuple[Callable[..., Any], str]:
    """The function, and a digest of its file."""
    try:
        function = import_named(name, "function")
    except InputError:
        raise
    except Exception as error:
        raise _failure(name, error, " on import") from None
    if not callable(function):
        raise InputError("{} has no function named {}.".format(*name.split(":", 1)))
    module = import_named(f"{name.partition(':')[0]}:__file__", "function")
    try:
        inspect.signature(function).bind(*[[]] * count)
    except TypeError as error:
        raise InputError(f"{name} must take {count} lists, one per input: {error}.") from None
    return function, hashlib.sha256(Path(module).read_bytes() if module else b"").hexdigest()


def show(audit: Audit, options: _flags.Audit) -> None:
    """Write the page, and say what it found."""
    audit.write(options.out)
    if options.json:
        print(json.dumps({k: v for k, v in vars(audit).items() if k != "examples"}, indent=2))
    else:
        print(f"{audit}\n\nPage: {options.out}")


def audit_function(name: str, arguments: list[str]) -> None:
    description = (
        "FUNCTION takes a list of questions and a list of as many PIL images, and returns a list "
        "of answers. MODULE is a Python file in this folder, without its suffix."
    )
    defaults = _flags.Audit(budget=_model.BUDGET), Function()
    options, own = _flags.parse("cvljax audit MODULE:FUNCTION", description, *defaults, arguments)
    if options.data is None:
        raise InputError("Give the examples to ask, with --data.")
    selection = Selection(where=own.where, columns=own.columns, images=own.images)
    with open_data(options.data.expanduser(), selection) as reading:
        if own.inputs:
            cases, present = _files.read_texts(reading, own.inputs, options.split, own.group_by)
        else:
            cases, present = _files.read_questions(reading, options.split, own.group_by)
        for note in cases.notes:
            say(note)
        function, version = _find(name, len(cases.inputs))
        journal = _model.open_journal(options.out, name, version, own.fresh)
        if journal.answers:
            say("If the model has changed since the last audit, pass --fresh.")

        def predict(*batch: list[Any]) -> Any:
            given = present(*batch)
            try:
                return function(*given)
            except Exception as error:
                asked = f" on a batch of {len(batch[0])} that starts with {batch[0][0][:80]!r}"
                raise _failure(name, error, asked) from None

        limits = {"budget": options.budget, "batch": own.batch, "partners": own.partners}
        subject = f"{name} on {options.data.resolve().name}"
        audit = _model.audit_cases(
            subject, predict, cases, journal, seed=options.seed, verbose=True, **limits
        )
    size = len(next(iter(cases.inputs.values())))
    show(dataclasses.replace(audit, advice=_model.advice(audit, size)), options)
