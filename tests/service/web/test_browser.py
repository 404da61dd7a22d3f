"""The details of the page and its viewer, in Chromium."""

import re

import numpy as np
import pytest
from pydicom import dcmread

from contournode.results import Flag, FlagKind, Note, NoteKind
from contournode.service.web import overview, viewers
from tests.service import peers
from tests.service.rigs import destination
from tests.service.sketcher import exported
from tests.service.web.browsers import choose, launched, open_viewer, places_of, save, visiting, wait_for_slice
from tests.service.web.scene import HEART, PIPE, scene_images
from tests.service.web.served import Served

pytestmark = pytest.mark.slow

HOSTILE_ID = "<script>alert(1)</script>"
HOSTILE_DESCRIPTION = '"><img src=x onerror=alert(2)>{{7*7}}&amp;'


@pytest.fixture(scope="module")
def browser():
    with launched("chromium") as browser:
        yield browser


@pytest.fixture
def page(browser, served):
    # Twice as fine, so that every outline fills some pixels with its own colour.
    with visiting(browser, served.url, served.password, device_scale_factor=2) as page:
        yield page


@pytest.fixture(scope="module")
def job(served):
    """Prone and feet first, so that the scan is stored upside down and back to front."""
    hostile = {"PatientID": HOSTILE_ID, "PatientName": "<i>Doe^Jo", "SeriesDescription": HOSTILE_DESCRIPTION}
    return served.submit(scene_images("FFP", **hostile))


def test_hostile_text_stays_text(page, job):
    page.goto("/")
    row = page.locator("#jobs tr", has_text=HOSTILE_ID)
    assert row.locator("bdi").all_inner_texts()[-2:] == [HOSTILE_ID, HOSTILE_DESCRIPTION]
    assert f"2 flags {PIPE.name}, scan" in " ".join(row.inner_text().split())
    row.click()
    wait_for_slice(page, "axial", "z =")
    assert page.locator(".heading bdi").all_inner_texts()[-2:] == [HOSTILE_ID, HOSTILE_DESCRIPTION]
    assert page.locator(".legend button").all_inner_texts() == ["Heart", PIPE.name, "GTV"]
    assert page.locator("main img, main script, main i").count() == 0
    assert "script" not in page.title()


def test_text_cannot_reverse_what_follows_it(page, served):
    job = served.submit(peers.series(SpecificCharacterSet="ISO_IR 192", PatientID="王\u202e12"))
    page.goto("/")
    assert page.locator(f"#job-{job['id']} .patient bdi").last.inner_text() == "王?12"


def test_the_three_views_hang_radiologically_with_each_contour_on_its_organ(page, job):
    open_viewer(page, job)
    # The heart lies to the left, front and head.
    for plane, letters, corner in [("axial", "RLAP", 1), ("coronal", "RLSI", 1), ("sagittal", "APSI", -1)]:
        outline, organ = places_of(page, plane, HEART.color), places_of(page, plane, 191)
        assert (np.sign(outline) == (corner, -1)).all()
        middles = [(each.min(axis=0) + each.max(axis=0)) / 2 for each in (outline, organ)]
        assert middles[0] == pytest.approx(middles[1], abs=0.01)
        assert "".join(page.locator(f"#{plane} .letter").all_inner_texts()) == letters


def test_wheel_keys_slider_and_click_move_through_the_scan(page, job):
    open_viewer(page, job)
    page.hover("#axial canvas")
    scrolled = page.evaluate("scrollY")
    page.mouse.wheel(0, 120)
    wait_for_slice(page, "axial", "z = 12.0")
    assert page.evaluate("scrollY") == scrolled
    for key, caption in [("ArrowUp", "z = 15.0"), ("PageDown", "z = -15.0"), ("End", "z = 36.0 mm · 25 of 25")]:
        page.press("#axial", key)
        wait_for_slice(page, "axial", caption)
    assert not len(places_of(page, "axial", HEART.color))
    page.fill("#axial input", "7")
    wait_for_slice(page, "axial", "z = -15.0")

    assert not len(places_of(page, "coronal", PIPE.color))
    size = page.locator("#axial canvas").bounding_box()
    x, y = (places_of(page, "axial", PIPE.color).mean(axis=0) + 0.5) * (size["width"], size["height"])
    page.click("#axial canvas", position={"x": x, "y": y})
    wait_for_slice(page, "coronal", re.compile(r"y = 1[12]\."))
    wait_for_slice(page, "sagittal", re.compile(r"x = -1[34]\."))
    assert len(places_of(page, "coronal", PIPE.color))


def test_windows_zoom_and_legend_change_the_picture(page, job):
    open_viewer(page, job)
    width = np.ptp(places_of(page, "axial", HEART.color)[:, 0])
    page.get_by_label("Bone").check()
    assert len(places_of(page, "axial", 91)) > 5000 > len(places_of(page, "axial", 191))
    page.check("[name=zoom][value='2']")
    assert np.ptp(places_of(page, "axial", HEART.color)[:, 0]) == pytest.approx(2 * width, rel=0.05)
    page.get_by_label("Draw Heart").uncheck()
    assert not len(places_of(page, "axial", HEART.color))
    page.locator(".legend button").nth(1).click()
    wait_for_slice(page, "axial", "z = -15.0")


def test_a_flag_jumps_to_each_run_of_its_slices_in_turn(page, job):
    open_viewer(page, job)
    for caption in ("z = -21.0", "z = -6.0", "z = -21.0"):
        page.get_by_role("button", name="Show").click()
        wait_for_slice(page, "axial", caption)
    assert len(places_of(page, "sagittal", PIPE.color))


def test_pointing_at_an_outline_names_it(page, job):
    open_viewer(page, job)
    size = page.locator("#axial canvas").bounding_box()
    on_outline = (places_of(page, "axial", HEART.color)[0] + 0.5) * (size["width"], size["height"])
    for (x, y), name in ((on_outline, "Heart"), ((5, 5), "")):
        page.hover("#axial canvas", position={"x": x, "y": y})
        assert page.inner_text("#axial figcaption span") == name


def test_serious_notes_are_in_sight_and_so_is_the_viewer(page, served):
    images = scene_images(SeriesDescription="many notes")
    job = served.submit(images)
    routine = [Note(f"Organ {number}", NoteKind.CUT, "cut off").as_json() for number in range(30)]
    with served.row(images) as (_, row):
        row.result.notes = [*routine, Note("Lung_L", NoteKind.PARTIAL, "partial").as_json()]
    open_viewer(page, job)
    assert "Lung_L is partial" in page.inner_text("#remarks") and "Organ" not in page.inner_text("#remarks")
    page.get_by_text("30 routine notes").click()
    assert "Organ 29 is cut off" in page.inner_text("#remarks")
    with served.row(images) as (_, row):
        row.result.notes = [f"Structure {number} was left out." for number in range(41)]  # as stored with no severity
    open_viewer(page, job)
    assert page.locator("#viewer").bounding_box()["y"] < 400
    page.get_by_text("38 more notes").click()
    assert "Structure 40" in page.inner_text("#remarks")


def test_a_flag_shows_its_structure_though_it_names_other_slices(page, served):
    images = scene_images(SeriesDescription="flag from a source")
    job = served.submit(images)
    with served.row(images) as (_, row):
        row.result.flags = [Flag("Heart", FlagKind.UNSURE, "Unsure.", (-30, -27), source="Ventricle_L").as_json()]
    open_viewer(page, job)
    page.get_by_role("button", name="Show").click()
    wait_for_slice(page, "axial", "z = 6.0")
    assert all(len(places_of(page, plane, HEART.color)) for plane in ("axial", "coronal", "sagittal"))


def test_a_job_that_waits_for_the_clinics_set_has_the_button_that_it_names(browser, tmp_path):
    rule = "[[rules]]\nwith_clinic_set = true\nclinic_set_wait_seconds = 3600"
    with Served(tmp_path, rule) as served, visiting(browser, served.url, served.password) as page:
        page.goto(f"/jobs/{served.submit(scene_images(), 'waiting_for_physician')['id']}")
        page.locator("#reason", has_text="press “Retry” to go on without it").wait_for()
        page.get_by_role("button", name="Retry").click()
        page.locator("h1 .done").wait_for()
        assert "without the clinic's set" in page.questions[0]


@pytest.fixture
def alone(browser, tmp_path):
    """A node and a page that no other test has used."""
    with Served(tmp_path) as served, visiting(browser, served.url, served.password) as page:
        yield served, page


def test_scores_are_saved_on_the_slice_and_a_returned_edit_shows_with_no_reload(alone):
    (served, page), images = alone, scene_images()
    job = served.submit(images)
    open_viewer(page, job)
    page.press("#axial", "ArrowUp")
    choose(page, "Heart", "3")
    choose(page, PIPE.name, "2")
    save(page, "Not saved. Scores need a reviewer")

    edited = exported(job["rtstruct_file"])
    del edited.ROIContourSequence[0].ContourSequence[2]
    served.send_back(edited)
    dice = peers.wait_for(lambda: served.job(images)["edits"])[0]["dice"]
    assert dice < 0.95 and f"edited\t{dice:.3f}" in page.locator(".received tbody tr").first.inner_text()
    assert page.inner_text("#drawn") == "Drawn: the automatic contours."
    page.get_by_label("Which contours").select_option(index=1)
    page.locator("#drawn", has_text="the returned set").wait_for()
    erased = dcmread(job["rtstruct_file"]).ROIContourSequence[0].ContourSequence[2].ContourData[2]
    page.fill("#axial input", str(round((erased + 36) / 3)))
    wait_for_slice(page, "axial", f"z = {erased:.1f}")
    assert not len(places_of(page, "axial", HEART.color))
    page.get_by_label("Which contours").select_option(index=0)
    assert len(places_of(page, "axial", HEART.color))
    page.fill("#axial input", "18")

    page.get_by_label("Reviewer").fill("<b>Zoë</b>")
    save(page)
    assert [each["score"] for each in served.job(images)["scores"]] == [3, 2]
    choose(page, "Heart", "4")
    choose(page, PIPE.name, "Remove my score")
    save(page)
    assert page.locator(".scores .badge:has(b)").all_inner_texts() == ["4 <b>Zoë</b>"]
    assert "z = 18.0" in page.inner_text("#axial output")

    page.get_by_role("link", name="Edits and scores").click()
    row = page.locator("#trend tr", has_text="Heart")
    row.wait_for()
    cells = row.locator("td").all_inner_texts()
    assert cells[:6] == ["4.0 (n = 1)", "1", "0", "1", "0", f"{dice:.3f}"] and "scene" in page.inner_text("#models")
    assert row.locator("svg circle").count() == 1


def test_a_button_acts_only_when_its_question_is_accepted(page, served):
    images = peers.series()
    job = served.submit(images)
    page.goto(f"/jobs/{job['id']}")
    page.agrees = False
    page.get_by_role("button", name="Resend").click()
    assert "again to every destination" in page.questions[0] and served.job(images)["timeline"] == job["timeline"]
    page.agrees = True
    [delivered] = served.data.results.rglob(f"*{job['id']:06d}*.dcm")
    delivered.unlink()
    page.get_by_role("button", name="Resend").click()
    peers.wait_for(delivered.exists)
    page.locator("#timeline", has_text="Resent.").wait_for()


def test_deleted_images_give_a_message_and_leave_the_figures(page, served):
    images = scene_images()
    job = served.submit(images)
    open_viewer(page, job)
    with served.row(images) as (_, row):
        row.changed_at = 0
    peers.wait_for(lambda: not served.job(images)["images_kept"])
    page.press("#axial", "ArrowUp")
    page.locator("#viewer .message", has_text="were deleted").wait_for()
    page.reload()
    assert "were deleted after the retention time" in page.inner_text("#no-pictures")
    assert f"{job['volumes_ml']['Heart']:.1f}" in page.inner_text("#structures")
    assert page.get_by_role("button", name="Retry").count() == 0


def test_the_front_page_is_paged_newest_first_and_says_when_it_is_stale(page, served, monkeypatch):
    monkeypatch.setattr(overview, "JOBS_ON_A_PAGE", 2)
    ids = [served.submit(peers.series(SeriesDescription="pelvis"), "skipped")["id"] for _ in range(3)]
    page.clock.install()
    page.goto("/")
    page.get_by_role("link", name="skipped 3").click()
    page.wait_for_url("**/?state=skipped")
    assert page.locator("tr.linked a").all_inner_texts() == [str(ids[2]), str(ids[1])]
    page.get_by_role("link", name="Older").click()
    page.wait_for_url("**/?page=2&state=skipped")
    assert page.locator("tr.linked a").all_inner_texts() == [str(ids[0])]
    assert re.search(r"Free disk\s+[\d,.]+ GB", page.inner_text("#node"))
    page.context.set_offline(True)
    page.clock.run_for(4000)
    page.locator("#stale").wait_for()


def test_chosen_scores_stay_in_sight_when_the_job_changes(page, served):
    images = scene_images()
    open_viewer(page, served.submit(images))
    choose(page, "Heart", "2")
    served.retry(images)
    page.locator("#stale", has_text="This job has changed").wait_for()
    page.get_by_label("Reviewer").fill("A")
    save(page, "Not saved")
    assert page.locator(".structure :checked[type=radio]").input_value() == "2"
    assert served.job(images)["scores"] == []


def test_retrying_a_job_whose_approved_set_came_back_asks_first(page, served):
    images = scene_images()
    job = served.submit(images)
    page.goto(f"/jobs/{job['id']}")
    served.send_back(exported(job["rtstruct_file"], ApprovalStatus="APPROVED"))
    page.locator("#retry [name=despite_approval]").wait_for(state="attached")
    page.get_by_role("button", name="Retry").click()
    page.locator("#timeline", has_text="Retried.").wait_for()
    assert page.questions[0].startswith("An APPROVED structure set has already come back")


def test_the_list_keeps_its_focus_and_its_place_as_it_updates(page, served, job):
    page.set_viewport_size({"width": 390, "height": 300})
    page.goto("/")
    link = page.get_by_role("link", name=f"Job {job['id']}", exact=True)
    link.focus()
    top = link.bounding_box()["y"]
    images = peers.series()
    newer = served.submit(images)
    page.locator(f"#job-{newer['id']} .done").wait_for()
    assert link.evaluate("link => link === document.activeElement")
    assert link.bounding_box()["y"] == pytest.approx(top, abs=1)
    with served.row(images) as (_, row):
        row.result.is_partial = True
    page.locator(f"#job-{newer['id']} .badge", has_text="partial").wait_for()


def test_a_search_finds_a_patient_by_name_and_date_and_keeps_them_out_of_the_address(page, served):
    images = peers.series(SpecificCharacterSet="ISO_IR 192", PatientName="Müller^Zoë", PatientID="RT-77")
    served.submit(images)
    page.goto("/")
    page.get_by_label("Patient name or ID").fill("zoe muller")
    page.get_by_role("button", name="Search").click()
    page.wait_for_url("**found=*")
    page.get_by_role("link", name="done 1").click()
    page.wait_for_url("**state=done*")
    assert page.locator(".patient bdi").all_inner_texts() == ["Müller, Zoë", "RT-77"]
    assert "muller" not in page.url
    page.get_by_label("To", exact=True).fill("2001-01-01")
    page.get_by_role("button", name="Search").click()
    page.get_by_text("No job matches.").wait_for()


def test_the_viewer_recovers_from_an_outage_and_from_being_busy(page, served, monkeypatch):
    open_viewer(page, served.submit(scene_images()))
    page.context.set_offline(True)
    page.press("#axial", "ArrowUp")
    page.locator("#viewer .message", has_text="not answering").wait_for()
    served.node.web._app.config["NODE"].viewers.close()
    monkeypatch.setattr(viewers, "MAX_OPEN_SCANS", 0)
    page.context.set_offline(False)
    page.locator("#viewer .message", has_text="busy").wait_for()
    monkeypatch.undo()
    wait_for_slice(page, "axial", "z = 18.0")
    page.locator("#viewer .message").wait_for(state="hidden")


def test_a_failed_delivery_offers_resend_first_and_is_remembered_once_dismissed(browser, tmp_path):
    down = destination(peers.free_port(), keys="give_up_seconds = 0")
    with Served(tmp_path, down) as served, visiting(browser, served.url, served.password) as page:
        page.goto(f"/jobs/{served.submit(peers.series(), 'failed')['id']}")
        assert page.locator(".actions button").all_inner_texts() == ["Resend", "Retry", "Dismiss"]
        assert "`" not in page.inner_text("main") and "“Resend”" in page.inner_text("#heading")
        page.get_by_role("button", name="Dismiss").click()
        page.locator("h1 .cancelled").wait_for()
        assert "never be sent to tps" in page.questions[0]
        page.goto("/")
        assert "1 never arrived" in page.inner_text(".destination")
