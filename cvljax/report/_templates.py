"""Filling in the pages' templates. All values are shown as text."""

from pathlib import Path
from typing import Any

import jinja2

from cvljax._io.storage import write_text


def render(template: str, **values: Any) -> str:
    templates = jinja2.Environment(
        loader=jinja2.PackageLoader("cvljax.report"),
        autoescape=True,
        trim_blocks=True,
        lstrip_blocks=True,
        undefined=jinja2.StrictUndefined,
    )
    return templates.get_template(template).render(**values)


def write(path: Path, template: str, **values: Any) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    write_text(path, render(template, **values))
