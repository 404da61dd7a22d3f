import pytest

from contournode.config import Config
from contournode.formats.dicom.series import read_scan
from contournode.formats.scan_titles import titles_for
from contournode.results import Note, NoteKind, StructureSet
from tests.ct_files import make_images, make_stack, save_images

OWN = {"extends": "lung", "label": "AI_{scan}", "name": "{date} {template}", "description": "Protocol 7."}
ALIKE = {name: {"extends": "lung"} for name in ("thorax_trial1", "thorax_trial2", "liver")}
ALIKE |= {side: {"extends": "lung", "label": f"Breast_auto_{side}"} for side in "LR"}
TEMPLATES = Config(templates={"own": OWN, **ALIKE}).templates


def titles(tmp_path, description, number, template):
    images = make_images(make_stack([0, 3]), SeriesDescription=description, SeriesNumber=number, SeriesDate="20240131")
    return titles_for(read_scan(save_images(tmp_path / "ct", images)), TEMPLATES.get(template), TEMPLATES)


@pytest.mark.parametrize(
    ("description", "number", "template", "label", "name"),
    [
        ("Thorax", 2, None, "S2_Auto", "Auto contours, S2 Thorax"),
        ("Thorax FB", 2, "breast_left", "FB_S2_breas_left", "Auto breast_left, FB S2 Thorax FB"),
        ("DIBH {date}", 302, "breast_right", "DIBH_S302_br_rig", "Auto breast_right, DIBH S302 DIBH {date}"),
        ("Average CT", 7, "lung_sbrt", "Avg_S7_lung_sbrt", "Auto lung_sbrt, Avg S7 Average CT"),
        ("Gated, 50.0%", 7, "lung", "50%_S7_lung", "Auto lung, 50% S7 Gated, 50.0%"),
        ("", None, None, "AutoContours", "Auto contours"),
        ("Thorax FB", 2, "own", "AI_FB_S2", "20240131 own"),
    ],
)
def test_the_label_and_name_say_which_scan_and_template(tmp_path, description, number, template, label, name):
    found = titles(tmp_path, description, number, template)
    assert (found.label, found.name) == (label, name)


def test_the_description_has_them_in_full(tmp_path):
    found = titles(tmp_path, "Thorax FB", 2, "own")
    assert found.description == "Template: own. Scan: FB S2. Series: Thorax FB. Date: 20240131. Protocol 7."


@pytest.mark.parametrize("replaces_uid", [None, "1.2"])
@pytest.mark.parametrize("kinds", [(), (NoteKind.PARTIAL,), (NoteKind.PARTIAL, NoteKind.UNEVALUATED_MODEL)])
def test_no_mark_makes_two_templates_or_two_scans_read_alike(tmp_path, kinds, replaces_uid):
    labels = {}
    for number in (2, 302):
        images = make_images(make_stack([0, 3]), SeriesDescription="DIBH", SeriesNumber=number)
        scan = read_scan(save_images(tmp_path / str(number), images))
        result = StructureSet(scan.stack, [], set_notes=tuple(Note(None, kind, "So it is.") for kind in kinds))
        for name, template in TEMPLATES.items():
            if number == 2 or not template.label:
                labels[number, name] = (
                    titles_for(scan, template, TEMPLATES).marked(result).replacing(replaces_uid).label
                )
    assert len(set(labels.values())) == len(labels) and max(map(len, labels.values())) <= 16
    if (kinds, replaces_uid) == ((NoteKind.PARTIAL,), None):
        assert (labels[2, "breast_left"], labels[2, "breast_right"]) == ("PARTIAL_S2_br_le", "PARTIAL_S2_br_ri")
