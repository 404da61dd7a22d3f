"""The trend's mark on a structure whose editing has risen."""

import json

import pytest

from contournode.storage.tables import Edit, ReturnedSet
from tests.cli.running import run
from tests.service.web.site import Site, add_account
from tests.storage.test_reviews import contour, new_job


def site_with(folder, surface_dices, toml=""):
    """Each is a case's for the heart, or a model's name from which on the cases are that model's."""
    site, model = Site(folder, toml), "a"
    with site.job_log.write() as session:
        for number, each in enumerate(surface_dices):
            if isinstance(each, str):
                model = each
                continue
            change = "removed" if each is None else "edited"
            edit = Edit(structure="Heart", roi_name="Heart", change=change, surface_dice=each)
            blank = dict.fromkeys(("source", "patient_id", "rtstruct_uid"), "")
            returned = ReturnedSet(digest=str(number), is_approved=True, is_current=True, edits=[edit], **blank)
            contour(session, new_job(session), model).result.returns.append(returned)
    return site


@pytest.mark.parametrize(
    ("surface_dices", "toml", "percents", "status"),
    [
        ([0.98] * 30 + [0.8] * 6, "", [20], 3),
        ([0.8] * 30 + [0.98] * 6, "", [2], 0),
        ([0.98] * 9 + [0.1], "", [2], 0),
        ([0.9] * 5, "", [10], 0),
        ([0.5] * 4 + [None] * 5, "", [None], 0),
        ([0.8] * 5, "[corrections]\naction_levels_percent = { heart = 25 }", [20], 0),
        ([0.95] * 5, "[corrections]\naction_level_percent = 4", [5], 3),
        ([0.8] * 5 + ["b"] + [1] * 5, "", [20, 0], 0),
    ],
    ids=["risen", "fallen", "one outlier", "at the level", "too few", "own level", "lower level", "mended"],
)
def test_the_latest_cases_are_held_against_the_level(tmp_path, capsys, surface_dices, toml, percents, status):
    site_with(tmp_path, surface_dices, toml)
    rows = json.loads(run(capsys, "trend", "--json", "--check", "-c", tmp_path / "node.toml", status=status).out)
    assert [row["recently_edited_percent"] for row in rows] == percents
    assert rows[-1]["past_action_level"] == bool(status)


def test_the_table_and_the_page_show_the_mark(tmp_path, capsys):
    site = site_with(tmp_path, [0.8] * 5)
    add_account(site.config, "ann", "sesame-sesame")
    assert "20.0, PAST" in run(capsys, "trend", "-c", tmp_path / "node.toml").out
    assert "past the action level" in site.script("ann", "sesame-sesame", "/trend").text
