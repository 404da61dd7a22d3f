"""Each job of a user from start to end, over TLS, in Chromium and Firefox, on a phone's screen and a desktop's."""

import re

import numpy as np
import pytest
from pydicom import dcmread

from tests.certificates import write_certificate
from tests.service import peers
from tests.service.sketcher import exported, shifted
from tests.service.web.browsers import choose, launched, places_of, save, sign_in, visiting, wait_for_slice
from tests.service.web.scene import HEART, scene_images
from tests.service.web.served import Served
from tests.service.web.site import add_account

pytestmark = pytest.mark.slow

PASSWORD = "größer als acht"
ROLES = {"Dr Ann": "review", "bo": "operate", "cy": "view"}
THEIR_COLOR = (255, 0, 255)


@pytest.fixture(scope="module")
def node(tmp_path_factory):
    folder = tmp_path_factory.mktemp("journeys")
    write_certificate(folder / "web.pem")
    with Served(folder, 'certificate = "web.pem"') as node:
        for name, role in ROLES.items():
            add_account(node.config, name, PASSWORD, role)
        yield node


@pytest.fixture(scope="module")
def job(node):
    """With the physician's own set, whose heart lies 4 mm to the left of the node's."""
    long_name = "Thorax_3mm_free_breathing_with_a_long_name_and_no_space"
    images = scene_images(SpecificCharacterSet="ISO_IR 192", PatientName="O'Brien^Łukasz", SeriesDescription=long_name)
    job = node.submit(images)
    theirs = shifted(exported(job["rtstruct_file"], StructureSetLabel="Dr Ann", Manufacturer="TPS"), 4)
    for keyword in ("StructureSetROISequence", "ROIContourSequence", "RTROIObservationsSequence"):
        del theirs[keyword].value[1:]
    del theirs.StructureSetROISequence[0].ROIGenerationDescription
    theirs.update({"StructureSetDescription": "", "ManufacturerModelName": "", "SoftwareVersions": ""})
    theirs.StructureSetROISequence[0].ROIName = "heart"
    theirs.ROIContourSequence[0].ROIDisplayColor = list(THEIR_COLOR)
    node.send_back(theirs)
    peers.wait_for(lambda: any(each["comparison"] for each in node.job(images)["returned"]))
    return node.job(images)


@pytest.fixture(scope="module", params=["chromium", "firefox"])
def browser(request):
    with launched(request.param) as browser:
        yield browser


def visit(browser, node, name=None, width=1280):
    url = f"https://127.0.0.1:{node.port}"
    return visiting(browser, url, name and PASSWORD, name, width, ignore_https_errors=True)


def assert_fits(page, *selectors):
    width = page.viewport_size["width"]
    assert page.evaluate("document.documentElement.scrollWidth") <= width
    for selector in selectors:
        box = page.locator(selector).first.bounding_box()
        assert box["x"] >= 0 and box["x"] + box["width"] <= width, selector


def assert_side_by_side(page, one, other):
    assert_fits(page, one, other)
    boxes = [page.locator(each).first.bounding_box() for each in (one, other)]
    assert abs(boxes[0]["y"] - boxes[1]["y"]) < 10


def assert_at_the_sign_in_page(page):
    page.get_by_label("Password").wait_for()
    assert "Brien" not in page.content()


@pytest.mark.parametrize("width", [390, 1280])
def test_a_physician_finds_compares_scores_and_downloads(browser, node, job, width):
    with visit(browser, node, "Dr Ann", width) as page:
        page.get_by_label("Patient name or ID").fill("obrien lukasz")
        page.get_by_role("button", name="Search").click()
        page.wait_for_url("**found=*")
        assert_fits(page, "#list .done")
        page.get_by_role("link", name=f"Job {job['id']}", exact=True).click()
        wait_for_slice(page, "axial", "z = 15.0")
        assert page.locator(".actions button").count() == page.get_by_role("link", name="Audit trail").count() == 0

        ours, dice = places_of(page, "axial", HEART.color), job["returned"][0]["comparison"][0]["dice"]
        assert 0.5 < dice < 0.9 and f"{dice:.3f}" in page.locator(".received tr", has_text="Heart").inner_text()
        assert_fits(page, ".received td:last-child", "#set-choice")
        page.get_by_role("button", name="Overlay").click()
        page.locator("#drawn", has_text="Dashed: the clinic's own set “Dr Ann”").wait_for()
        assert len(places_of(page, "axial", THEIR_COLOR)) and len(places_of(page, "axial", HEART.color))
        page.get_by_label("Which contours").select_option(index=1)
        page.locator("#drawn", has_text="Drawn: the clinic's own set").wait_for()
        theirs = places_of(page, "axial", THEIR_COLOR)
        assert not len(places_of(page, "axial", HEART.color))
        moved = (theirs.min(axis=0) - ours.min(axis=0)) / np.ptp(ours, axis=0)
        assert moved == pytest.approx((4 / 20, 0), abs=0.06)  # of the heart's 20 mm
        page.get_by_role("button", name="Show").click()
        wait_for_slice(page, "axial", "z = -21.0")
        assert page.inner_text("#drawn").startswith("Solid: the automatic contours")

        assert_side_by_side(page, "[data-name=Heart] > button", "[data-name=Heart] > .choices")
        choose(page, "Heart", "4")
        with page.expect_download() as download:
            page.get_by_role("link", name="Download RTSTRUCT").click()
        assert dcmread(download.value.path()).SOPInstanceUID == job["rtstruct_uid"] and page.questions == []
        with node.node.job_log.write():  # which holds the save up
            save(page, "Saving")
            choose(page, "Heart", "5")
        page.locator(".scores .badge", has_text="4 Dr Ann").wait_for()
        page.locator(".submit button:enabled").wait_for()
        assert page.inner_text("#structures [role=status]") == "1 not yet saved."
        save(page)

        page.get_by_role("link", name="Edits and scores").click()
        page.locator("#trend .score", has_text="5.0 (n = 1)").wait_for()
        assert_side_by_side(page, "#trend tbody th", "#trend .score")


@pytest.mark.parametrize("width", [390, 1280])
def test_a_physicist_mends_a_failed_job_and_reads_the_audit_trail(browser, node, width):
    failed = node.submit([image for image in peers.series(12) if image.InstanceNumber != 5], "failed")
    with visit(browser, node, "bo", width) as page:
        page.get_by_role("link", name=f"Job {failed['id']}", exact=True).click()
        page.locator("#reason", has_text="press “Retry with gaps”").wait_for()
        assert page.locator(".actions button").all_inner_texts() == ["Retry with gaps", "Dismiss"]
        assert_fits(page, "#dismiss", "#timeline td:last-child")
        page.get_by_role("button", name="Retry with gaps").click()
        page.locator("h1 .done").wait_for()  # the page follows the job by itself
        page.get_by_role("link", name="Who opened or changed it").click()
        page.locator("#audit tr", has_text="retried with gaps").wait_for()
        page.get_by_label("Job", exact=True).fill("")
        page.get_by_label("Kind").select_option("sign-in")
        page.get_by_role("button", name="Filter").click()
        page.wait_for_url("**kind=sign-in*")
        assert re.search(r"bo\s+signed in", page.locator("#audit tbody tr").first.inner_text())
        assert_fits(page, "#audit td:last-child")


def test_signing_out_clears_every_tab_and_back_shows_nobody(browser, node, job):
    with visit(browser, node, width=390) as page:
        page.goto(f"/jobs/{job['id']}")
        sign_in(page, "cy", "a slip")
        page.get_by_role("alert").wait_for()
        assert_fits(page, "form")
        sign_in(page, "cy", PASSWORD)
        page.locator("h1", has_text="Brien").wait_for()
        assert page.get_by_role("button", name="Save scores").count() == 0
        other = page.context.new_page()
        other.goto("/")
        other.goto("/trend")
        other.get_by_role("button", name="Sign out").click()
        other.get_by_text("You are signed out").wait_for()
        assert_at_the_sign_in_page(page)
        other.evaluate("history.back()")
        other.wait_for_url(re.compile("/sign-in$"))
        assert_at_the_sign_in_page(other)

        page.get_by_label("Password").fill(PASSWORD[:5])
        sign_in(other, "bo", PASSWORD)
        other.locator(".who", has_text="bo").wait_for()
        assert page.get_by_label("Password").input_value() == PASSWORD[:5]
        sign_in(page, "Dr Ann", PASSWORD)
        other.locator(".who", has_text="Dr Ann").wait_for()
        assert job["patient_id"] in other.inner_text("#jobs") and other.url.endswith(f":{node.port}/")


def test_an_idle_page_warns_and_then_clears_although_it_polls(browser, node, job):
    sessions = node.node.web._app.config["SESSIONS"]
    with visit(browser, node, "Dr Ann") as page:
        page.goto(f"/jobs/{job['id']}")
        choose(page, "Heart", "2")
        *_, login = sessions._open.values()
        page.wait_for_timeout(2500)  # for the page to report that
        login.active_at -= 14.5 * 60
        page.locator("#ending").wait_for()
        page.keyboard.press("Shift")
        page.locator("#ending").wait_for(state="hidden")
        login.active_at -= 15 * 60 - 7
        page.get_by_text("time ran out").wait_for()
        assert_at_the_sign_in_page(page)
        sign_in(page, "Dr Ann", PASSWORD)
        wait_for_slice(page, "axial", "z = 15.0")
        assert page.questions == []
