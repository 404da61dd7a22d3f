import pytest
from pydicom import dcmread
from pynetdicom import build_context
from sqlalchemy import select

from contournode.config import load_config
from contournode.service.checks.protocols import check_protocols
from contournode.storage.tables import MeasuredDose
from tests.dose.files import write_dose, write_plan
from tests.service import peers
from tests.service.web.browsers import launched, visiting
from tests.service.web.scene import scene_images
from tests.service.web.served import Served

pytestmark = pytest.mark.slow

RULES = """
[dose]
protocol = "lung_sbrt_3"

[[rules]]
attributes = { SeriesDescription = "checked" }
protocol = "ours.csv"
"""


@pytest.fixture(scope="module")
def planned(tmp_path_factory):
    """A job with a flat dose of 12.5 Gy in 5 fractions, which a rule checks."""
    folder = tmp_path_factory.mktemp("planned")
    (folder / "ours.csv").write_text("structure,metric,aim,limit,fractions\nHeart,Max[Gy],,<=10,5\nLiver,Max[Gy],,<=9")
    with Served(folder, RULES) as served:
        images = scene_images(z_mm=range(9, 22, 3), SeriesDescription="checked", PatientName="Doe^Jo")
        served.page = f"/jobs/{served.submit(images)['id']}"
        assert served.get(f"{served.page}/dose.csv").status == 404
        keys = {"PatientID": images[0].PatientID, "FrameOfReferenceUID": images[0].FrameOfReferenceUID}
        dose = write_dose(folder / "dose.dcm", 12.5, spacing_mm=(50, 50), heights_mm=(-200, 200), **keys)
        for dataset in map(dcmread, (write_plan(folder / "plan.dcm", ((5, (1,)),), **keys), dose)):
            assert peers.send(served.node.report.port, [dataset], contexts=[build_context(dataset.SOPClassUID)]) == [0]
        peers.wait_for(lambda: served.job(images)["dose"])
        served.dose = served.job(images)["dose"]
        yield served


def test_a_rule_chooses_the_protocol_and_the_page_has_its_verdicts_and_downloads(planned):
    assert [(each["value"], each["verdict"]) for each in planned.dose["checks"]] == [
        (12.5, "failed"),
        (None, "unknown"),
    ]
    text = planned.get(planned.page).text
    assert all(part in text for part in ("On the automatic contours.", ">12.50<", "1 failed, 1 unknown"))
    assert ">12.50<" in text.partition("Every structure")[2]
    table, plot, html, pdf = (
        planned.get(f"{planned.page}/{name}") for name in ("dose.csv", "dvh.svg", "report.html", "report.pdf")
    )
    assert all(each.headers["Content-Disposition"].startswith("attachment") for each in (table, html, pdf))
    assert (",12.5," in table.text, "<polyline" in plot.text, "Doe, Jo" in html.text, pdf.text[:4]) == (
        *[True] * 3,
        "%PDF",
    )
    assert planned.get(f"{planned.page}/report.pdf", Authorization=None).status == 401
    assert planned.get(f"{planned.page}/dose.csv", Authorization=None).status == 401
    assert planned.get(f"{planned.page}/report.pdf?plan=7").status == 404


def test_a_table_that_was_stored_with_whole_cells_is_shown(planned):
    with planned.node.job_log.write() as session:
        stored = session.scalars(select(MeasuredDose)).one()
        whole = {key: value for key, value in stored.figures["text"].items() if key != "cell_parts"}
        stored.figures = stored.figures | {"text": whole}
    assert ">12.50<" in planned.get(planned.page).text.partition("Every structure")[2]


def test_a_curve_can_be_picked_and_read_on_the_page_and_in_the_saved_report(planned, tmp_path):
    def reading(page):
        page.get_by_role("button", name="None").click()
        page.locator("dvh-plot .list label", has_text="Heart").first.click()
        page.get_by_label("Read at").fill("10")
        return page.locator("dvh-plot .plot polyline").count(), "".join(page.locator(".reading").all_inner_texts())[:6]

    (tmp_path / "report.html").write_text(planned.get(f"{planned.page}/report.html").text)
    with launched("chromium") as browser:
        with visiting(browser, planned.url, planned.password) as page:
            page.goto(planned.page)
            assert reading(page) == (1, "100.0%")
        (page := browser.new_context(offline=True).new_page()).goto((tmp_path / "report.html").as_uri())
        assert reading(page) == (1, "100.0%")


def test_check_names_the_line_of_a_bad_protocol(tmp_path):
    (tmp_path / "node.toml").write_text(RULES)
    (tmp_path / "ours.csv").write_text("structure,metric,aim,limit\nHeart,Max,,<=10")
    shipped, ours = check_protocols(load_config(tmp_path / "node.toml"))
    assert (shipped.verdict, ours.verdict, ours.detail[:6]) == ("warning", "failed", "Line 2")
