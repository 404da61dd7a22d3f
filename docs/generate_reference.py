"""Writes the reference pages that come from the code: `python -m docs.generate_reference`."""

import ast
import inspect
import json
from collections.abc import Iterable, Iterator
from enum import Enum
from itertools import pairwise
from pathlib import Path
from typing import Any, Literal, get_args, get_origin, get_type_hints

from pydantic import BaseModel
from pydantic.fields import FieldInfo
from typer.main import get_command

from contournode.anatomy.catalogue import CATALOGUE, Group
from contournode.cli.main import app
from contournode.config import Config
from contournode.config.template_entries import Margins
from contournode.config.templates import SHIPPED

NOTICE = "<!-- Made from the code by `python -m docs.generate_reference`. Do not edit. -->"
GROUPS = {Group.BODY: "Body", Group.THORACIC: "Thoracic", Group.CARDIAC: "Cardiac", Group.CHEST: "Chest"}

CONFIGURATION = """\
The node reads one TOML file, once: the one given with `--config`, else the one named in `CONTOURNODE_CONFIG`, else
`contournode.toml` in the current folder. `contournode init` writes one to start from. Relative paths start from the
file's folder, and an unknown key is an error. After a change, run `contournode check` and restart the node."""

COMMANDS = """\
The exit status is 0 for done, 1 for input refused or work failed, 2 for wrong usage or configuration, and 3 when a
protocol, a tolerance or an action level that you asked about is not met or cannot be judged. Commands about jobs work
whether or not the node is running; run them as its user. `--config FILE` names the
[config file](configuration.md), and `--json` prints JSON. `-c` is short for `--config`, and `-o` for `--output`."""

STRUCTURES = """\
![Contours on a CT, in three planes](../contours.png)

Names follow TG-263 where it has one. These are the node's own: `Bronchus_Prox` (the nearest is `AirWay_Prox`), `Ribs`
(`Rib`), `A_LCX`, `Node_SA`, `Node_AV`, `Heart_Base`, `Sternum`, `LN_Ax_L4`, `LN_Interpec` and the `LV_` segments.
Two names hold more than they say: `SpinalCord` is the bony
canal, and `VBs` is whole vertebrae. Their descriptions and codes say so, and a template can rename either.

A clinic's ROI is recognised under these names and their usual synonyms, in any case and word order, such as `L_Lung`
or `Lung left`. `SpinalCanal`, `AirWay_Prox` and `Rib` are recognised too, in a set that has nothing nearer.

The groups Thoracic, Cardiac and Chest each have a bundled model, and `Body` comes from the image
alone. A constructed structure is built from its neighbours by geometry, not found in the image. A patient stated
to be male gets breasts only from a [template](../templates.md) that lists them.
An [optional](regional.md) structure is a draft, and is also drawn only for a template that lists it.
[Accuracy](../evidence/accuracy.md) says how good the contours are."""

NOT_DRAWN = """\
Tumours and target volumes are not drawn, nor are the mediastinal nodal stations or any organ that is not listed
above. A template can add a placeholder for one, and you can [train a model](../train.md) that draws it."""


def configuration() -> str:
    return _page("Configuration", CONFIGURATION, *_sections(Config, "", "Top level", {}))


def commands() -> str:
    return _page("Commands", COMMANDS, *_commands(get_command(app), "contournode"))


def structures() -> str:
    parts = []
    for group, title in GROUPS.items():
        entries = [entry for entry in CATALOGUE.values() if entry.group is group]
        rows = [
            (f"`{e.name}`", e.meaning + ", constructed" * bool(e.needs) + ", optional" * (not e.by_default), e.limits)
            for e in entries
        ]
        parts += [f"## {title}", _table(("Name", "Structure", "Extent"), rows)]
    templates = [
        (f"`{name}`", ", ".join(f"`{e.name}`" for e in template.structures if e.write), template.description or "")
        for name, template in SHIPPED.items()
    ]
    parts += ["## Not drawn", NOT_DRAWN, "## Shipped templates", _table(("Name", "Structures", "Source"), templates)]
    return _page(f"The {len(CATALOGUE)} structures", STRUCTURES, *parts)


def _page(title: str, *parts: str) -> str:
    return "\n\n".join([NOTICE, f"# {title}", *filter(None, parts)]) + "\n"


def _table(heads: tuple[str, ...], rows: Iterable[tuple[str, ...]]) -> str:
    lines = ["| " + " | ".join(" ".join(c.replace("|", r"\|").split()) for c in row) + " |" for row in (heads, *rows)]
    return "\n".join([lines[0], "|---" * len(heads) + "|", *lines[1:]]) if lines[1:] else ""


def _sections(section: type[BaseModel], path: str, title: str, seen: dict[type, str]) -> Iterator[str]:
    yield f"## {title}"
    if section in seen:
        yield f"As {seen[section]}."
        return
    seen[section] = title
    meanings = _docstrings_of_fields(section)
    inner = {key: found for key, field in section.model_fields.items() if (found := _section_in(field.annotation))}
    rows = [
        (f"`{key}`", _default(field), field.description or meanings[key])
        for key, field in section.model_fields.items()
        if key != "called" and (key not in inner or key in meanings)  # the config itself fills in `called`
    ]
    yield inspect.cleandoc(section.__doc__ or "")
    yield _table(("Key", "Default", "Meaning"), rows)
    for key, kind in inner.items():
        container = get_origin(section.model_fields[key].annotation)
        name = f"{path}{key}.NAME" if container is dict else path + key
        yield from _sections(kind, f"{name}.", f"`[[{name}]]`" if container is tuple else f"`[{name}]`", seen)


def _section_in(kind: Any) -> type[BaseModel] | None:
    if isinstance(kind, type) and issubclass(kind, BaseModel):
        return None if kind is Margins else kind
    return next(filter(None, map(_section_in, get_args(kind))), None)


def _docstrings_of_fields(section: type[BaseModel]) -> dict[str, str]:
    """Pydantic can do this, but would then parse the source at every start of the program."""
    return {
        ast.unparse(field.target): str(text.value.value)
        for kind in section.__mro__
        if kind.__module__.startswith("contournode.") and not kind.__name__.startswith("_")
        for source in ast.parse(inspect.getsource(kind)).body
        if isinstance(source, ast.ClassDef)
        for field, text in pairwise(source.body)
        if isinstance(field, ast.AnnAssign) and isinstance(text, ast.Expr) and isinstance(text.value, ast.Constant)
    }


def _default(field: FieldInfo) -> str:
    if field.is_required():
        return "required"
    value = field.get_default(call_default_factory=True)
    return f"`{json.dumps(value, default=str)}`" if value or value == 0 else ""


def _commands(group: Any, path: str) -> Iterator[str]:
    for name, command in getattr(group, "commands", {}).items():
        usage, rows, kinds = [path, name], [], get_type_hints(inspect.unwrap(command.callback))
        for each in command.params:
            value = "" if getattr(each, "is_flag", False) else each.metavar or each.opts[0].strip("-").upper()
            words = value if each.param_type_name == "argument" else f"{each.opts[0]} {value}".strip()
            is_common = each.opts[0] in ("--config", "--json")
            if each.required or each.param_type_name == "argument" or is_common:
                usage.append(f"[{words}]" if is_common else words)
            choices = ", ".join(f"`{choice}`" for choice in _choices(kinds[each.name]))
            notes = [each.help or "", choices and f"One of {choices}.", each.default and f"Default: `{each.default}`."]
            if not is_common:
                rows.append((f"`{words}`", " ".join(filter(None, notes))))
        yield from (f"## {path} {name}", f"    {' '.join(usage)}", inspect.cleandoc(command.help))
        yield _table(("Argument", "Meaning"), rows)
        yield from _commands(command, f"{path} {name}")


def _choices(kind: Any) -> list[Any]:
    if isinstance(kind, type) and issubclass(kind, Enum):
        return list(kind)
    if get_origin(kind) is Literal:
        return list(get_args(kind))
    return [choice for inner in get_args(kind) for choice in _choices(inner)]


GENERATED = {"configuration.md": configuration, "commands.md": commands, "structures.md": structures}

if __name__ == "__main__":
    for file_name, page in GENERATED.items():
        (Path(__file__).parent / "reference" / file_name).write_text(page(), encoding="utf-8")
