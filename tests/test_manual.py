"""The manual's examples, links and generated pages."""

import re
import tomllib
from pathlib import Path

import numpy as np
import pytest
from typer.main import get_command

from contournode.anatomy.catalogue import CATALOGUE, Entry
from contournode.anatomy.structures import STRUCTURES, Structure
from contournode.cli.main import app
from contournode.config import Config
from contournode.config.templates import SHIPPED
from contournode.evaluation.verdicts import load_tolerances
from contournode.geometry.contours import Contour, Roi
from contournode.pipeline.templating import apply_template
from contournode.results import DrawnStructure, StructureSet
from docs.generate_reference import GENERATED
from tests.ct_files import make_stack
from tests.formats.shapes import square

ROOT = Path(__file__).parents[1]
FILES = sorted([*ROOT.glob("[RC]*.md"), *ROOT.glob("docs/**/*.md"), *ROOT.glob("recipes/**/*.md")])
PAGES = {str(path.relative_to(ROOT)): path.read_text(encoding="utf-8") for path in FILES}
STACK = make_stack(np.arange(0, 60, 3), rows=100, columns=100, spacing_mm=(1, 1))


def examples(page):
    return re.findall(r"```toml\n(.*?)```", PAGES[page], re.S)


def templates_in_the_manual():
    for page in PAGES:
        for example in examples(page):
            if "[templates." in example:
                own = tomllib.loads(example)["templates"]
                yield from (Config(templates=own).templates[name] for name in own)


@pytest.mark.parametrize("template", [*SHIPPED.values(), *templates_in_the_manual()], ids=lambda each: each.called)
def test_every_template_makes_all_that_it_lists_from_what_the_node_draws(template):
    rings = dict.fromkeys(CATALOGUE, square(40, 55)) | {"Body": square(5, 95)}
    drawn = [DrawnStructure(STRUCTURES[name], [Contour(n, rings[name]) for n in range(5, 15)], STACK) for name in rings]
    ptv = Roi(Structure("PTV_50", "", "", (255, 0, 0)), [Contour(n, square(45, 50)) for n in range(9, 11)])
    result = apply_template(StructureSet(STACK, drawn), template, [ptv] if template.called == "lung_sbrt" else None)
    assert list(result) == [entry.name for entry in template.structures if entry.write]
    assert all(ml > 0 or "GTV" in name for name, ml in result.volumes_ml.items())


@pytest.mark.parametrize("name", GENERATED)
def test_a_generated_page_is_what_the_code_gives(name):
    assert PAGES[f"docs/reference/{name}"] == GENERATED[name](), "run python -m docs.generate_reference"


def test_the_manual_gives_each_structures_limits_as_the_catalogue_has_them():
    drawn, _ = PAGES["docs/reference/structures.md"].split("## Not drawn")
    rows = re.findall(r"^\| `(\w+)` \| .* \| (.*) \|$", drawn, re.M)
    assert dict(rows) == {name: entry.limits for name, entry in CATALOGUE.items()}


@pytest.mark.parametrize("page", PAGES)
def test_every_link_leads_to_a_file_and_its_heading(page):
    for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", PAGES[page]):
        target = (ROOT / page).parent / path if path else ROOT / page
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(encoding="utf-8"), re.M)
            assert anchor in [re.sub(r"[^\w -]", "", each).lower().replace(" ", "-") for each in headings], path


@pytest.mark.parametrize(
    "page", ["backup.md", "breast.md", "connect.md", "run.md", "security.md", "study.md", "reference/models.md"]
)
def test_a_guides_settings_are_valid(page):
    for example in examples(f"docs/{page}"):
        assert Config.model_validate(tomllib.loads(example)).model_fields_set


def test_the_example_of_tolerances_is_valid(tmp_path):
    (tmp_path / "limits.toml").write_text(*examples("docs/commission.md"))
    assert load_tolerances(tmp_path / "limits.toml", ()).structures


def test_the_examples_for_routine_qa_are_valid(tmp_path):
    limits, settings = examples("docs/qa.md")
    (tmp_path / "limits.toml").write_text(limits)
    assert load_tolerances(tmp_path / "limits.toml", ()).limits("Heart") == {"dice": 0.98, "hd95_mm": 1}
    assert Config.model_validate(tomllib.loads(settings)).corrections.action_level_for("A_LAD") == 40


@pytest.mark.slow
def test_every_command_in_the_manual_has_the_options_that_it_is_given():
    lines = re.findall(r"(?:^|`|&& )contournode ([a-z][^`#&|\n]*)", "\n".join(PAGES.values()), re.M)
    assert len(lines) > 30
    for line in lines:
        command = get_command(app).commands[line.split()[0]]
        command = getattr(command, "commands", {}).get("".join(line.split()[1:2]), command)
        known = {name for each in command.params for name in (*each.opts, *each.secondary_opts)}
        assert set(re.findall(r"(?<= )--?[a-z][\w-]*", line)) <= {*known, "--help"}, line


def test_the_examples_of_templates_and_rules_are_one_valid_config():
    config = Config.model_validate(tomllib.loads("\n".join(examples("docs/templates.md"))))
    assert {rule.template for rule in config.rules} >= {"our_lung", "lung_sbrt"}


def test_the_example_of_a_new_structure_is_an_entry():
    [(name, keys)] = tomllib.loads(*examples("docs/architecture.md"))["structures"].items()
    assert Entry(name=name, **keys).possible.volume_ml == (0, 900)
