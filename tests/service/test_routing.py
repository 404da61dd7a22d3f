import os
from collections import Counter

import pytest
from pydicom import Dataset, dcmread

from contournode.config import Origin, load_config
from contournode.errors import ContournodeError
from contournode.formats.dicom import files
from contournode.service.routing import route_of
from contournode.storage.spool import SeriesFolder
from tests.service import peers
from tests.service.rigs import LONG, QUIET
from tests.service.sketcher import FLAG, SketchingBench

RULES = """
[[destinations]]
folder = "tps"
[[destinations]]
folder = "research"
forward_ct = true

[templates.breast]
structures = [{ name = "Hart_AI", source = "Heart" }]

[[rules]]
name = "nothing from the archive"
sender = "PACS*"
skip = true
[[rules]]
name = "breast"
called_ae_title = "CN_BREAST"
template = "breast"
destinations = "tps"
[[rules]]
called_ae_title = "CN_MIP"
projections = true
[[rules]]
name = "thin trial scans"
attributes = { SeriesDescription = ["*trial*", "study ?"], SliceThickness = "<= 2" }
thoracic_model = "models/trial"
destinations = ["research"]
"""


@pytest.fixture(scope="module")
def node(tmp_path_factory):
    folder = tmp_path_factory.mktemp("rules")
    for name in ("tps", "research"):
        (folder / name).mkdir()
    with SketchingBench(folder, RULES) as node:
        yield node


def places(job):
    return [delivery["destination"] for delivery in job["deliveries"] if delivery["state"] == "delivered"]


def roi_names(job):
    return [roi.ROIName for roi in dcmread(job["rtstruct_file"]).StructureSetROISequence]


@pytest.mark.slow
def test_with_no_matching_rule_everything_goes_everywhere_and_the_job_has_its_flags(node):
    job = node.job(node.contoured(peers.series(SeriesDescription="trial", SliceThickness=3)))
    assert (job["state"], job["rule"], job["model_version"], places(job)) == (
        "done",
        None,
        "usual",
        ["tps", "research"],
    )
    assert job["flags"] == [{"structure": "Heart", "kind": "volume", "message": FLAG.message, "z_mm": [3, 6]}]


def test_the_called_title_chooses_the_template_and_the_destination_even_for_a_resend(node):
    images = node.contoured(called="CN_BREAST")
    node.resend(images)
    node.deliver()
    job = node.job(images)
    assert (job["rule"], job["template"], roi_names(job), places(job)) == ("breast", "breast", ["Hart_AI"], ["tps"])
    assert peers.associate(node.port, called="CN_LUNG").is_rejected


def test_attributes_choose_a_model_that_is_loaded_once(node):
    for description in ("Lung TRIAL arm", "Study 7"):
        job = node.job(node.contoured(peers.series(SeriesDescription=description, SliceThickness="2.0")))
        assert (job["rule"], job["model_version"], places(job)) == ("thin trial scans", "trial", ["research"])
    assert (node.folder / "loads").read_text().split()[1::2] == ["usual", "trial"]


def test_a_skipped_series_troubles_no_one_though_incomplete_and_is_contoured_when_the_scanner_sends_it(node):
    images = peers.series()
    node.send(images[:3] + images[5:], calling="PACS1")
    node.finish(LONG)
    assert node.why(images, "rule") == ("skipped", "rule_skips", "nothing from the archive")
    assert node.state(node.contoured(images, calling="PACS1")) == "skipped"
    assert node.possible(images) == set()
    assert node.state(node.contoured(images)) == "done"


def test_sending_again_to_another_title_contours_again_but_an_archives_echo_changes_nothing(node):
    images = node.contoured()
    first = node.job(images)
    second = node.job(node.contoured(images, called="CN_BREAST"))
    assert (second["state"], roi_names(second), second["replaces_uid"]) == ("done", ["Hart_AI"], first["rtstruct_uid"])
    assert node.job(node.contoured(images, calling="PACS1")) == second


@pytest.mark.parametrize(
    "marks", [{"ImageType": ["DERIVED", "SECONDARY", "AXIAL", "MIP"]}, {"SeriesDescription": "t-MaxIP"}]
)
def test_a_mip_is_skipped_unless_a_rule_asks_for_projections(node, marks):
    images = node.contoured(peers.series(**marks))
    assert node.why(images) == ("skipped", "projection")
    job = node.job(node.contoured(images, called="CN_MIP"))
    assert job["state"] == "done" and "not their true size" in dcmread(job["rtstruct_file"]).StructureSetDescription


def test_a_header_is_parsed_once_in_the_node(node, monkeypatch):
    calls = Counter()

    def count(owner, name):
        original = getattr(owner, name)
        monkeypatch.setattr(owner, name, lambda *a, **k: calls.update([name]) or original(*a, **k))

    count(files, "_parse_header")
    images = peers.series()
    node.send(images)
    node.pass_time(QUIET)
    node.contour()
    assert node.state(images) == "sending"
    assert calls == {"_parse_header": len(images) + 2}  # the rules look at one when it is queued, and when it is begun
    node.deliver()


def test_attributes_are_found_in_functional_groups_and_among_several_values(node):
    measures, group = Dataset(), Dataset()
    measures.SliceThickness = 1.5
    group.PixelMeasuresSequence = [measures]
    images = peers.series(SeriesDescription="trial", SliceThickness=..., SharedFunctionalGroupsSequence=[group])
    node.send(images)
    with node.row(images) as (_, job):
        assert route_of(node.config, job, SeriesFolder(node.data, job)).rule == "thin trial scans"
    node.finish()
    values = {"SeriesDescription": ["other", "trial"], "SliceThickness": []}
    assert node.config.route_for(Origin("CTSIM", "", values.__getitem__)).rule is None
    values["SliceThickness"] = ["1"]
    assert node.config.route_for(Origin("CTSIM", "", values.__getitem__)).rule == "thin trial scans"


def test_a_folder_gets_whole_files_that_only_the_group_may_read_and_the_ct_if_asked(node):
    before = set((node.folder / "research").iterdir())
    umask = os.umask(0o022)
    try:
        images = node.contoured(peers.series(PatientID="../../P1"))
    finally:
        os.umask(umask)
    written = set((node.folder / "research").iterdir()) - before
    uids = {image.SOPInstanceUID for image in images} | {node.job(images)["rtstruct_uid"]}
    assert sorted(dcmread(file).SOPInstanceUID for file in written) == sorted(uids)
    assert {file.stat().st_mode & 0o777 for file in written} == {0o640}


def test_a_folder_that_has_gone_is_waited_for_and_not_made(node):
    (node.folder / "tps").rename(node.folder / "unmounted")
    images = node.contoured(called="CN_BREAST")
    assert node.state(images) == "sending" and "cannot write to" in node.job(images)["reason"]
    assert not (node.folder / "tps").exists()
    (node.folder / "unmounted").rename(node.folder / "tps")
    node.now += 2
    node.deliver()
    assert node.state(images) == "done"


def test_a_resend_never_goes_to_a_destination_that_the_rule_left_out(node):
    images = node.contoured(called="CN_BREAST")
    node.configure('[[destinations]]\nfolder = "research"')
    try:
        with pytest.raises(ContournodeError, match="left the config"):
            node.resend(images)
    finally:
        node.configure(RULES)


@pytest.mark.slow
def test_a_rule_adds_a_model_and_a_destination_gets_the_seg_that_it_asks_for(tmp_path):
    (tmp_path / "viewer").mkdir()
    toml = """
        contouring.extra_models = ["everyones"]
        destinations = [{ folder = "viewer", formats = ["rtstruct", "seg"] }]
        rules = [{ extra_models = ["trial"] }]
    """
    node = SketchingBench(tmp_path)
    node.config_file.write_text(f"listener.port = 0\n{toml}")
    node.config = load_config(node.config_file)
    with node:
        images = peers.series()
        node.send(images)
        node.finish()
        job = node.job(images)
    assert (job["state"], job["model_version"], list(node.data.scratch.iterdir())) == ("done", "everyones+trial", [])
    written = {each.Modality: each for each in map(dcmread, tmp_path.glob("viewer/*.dcm"))}
    assert sorted(written) == ["RTSTRUCT", "SEG"]
    assert [segment.SegmentLabel for segment in written["SEG"].SegmentSequence] == ["Heart", "SpinalCord"]
    assert written["SEG"].pixel_array.sum() == len(images) * (8 * 8 + 2 * 2)
