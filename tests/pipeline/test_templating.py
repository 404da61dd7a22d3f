import subprocess
from dataclasses import replace

import numpy as np
import pytest
from pydicom import dcmread

from contournode.anatomy.structures import STRUCTURES
from contournode.config.templates import Template
from contournode.errors import UnsafeScanError
from contournode.formats.dicom.rtstruct_reader import read_rois
from contournode.formats.dicom.rtstruct_writer import write_rtstruct
from contournode.formats.dicom.series import read_scan
from contournode.geometry.contours import Contour, volume_ml
from contournode.pipeline.templating import apply_template
from contournode.results import DrawnStructure, Flag, Note, NoteKind, StructureSet
from tests.ct_files import make_images, make_stack, save_images
from tests.formats.shapes import square
from tests.needs import debian_tool

STACK = make_stack(np.arange(0, 90, 3), rows=100, columns=100, spacing_mm=(1, 1))
UNSURE = Flag("A_LAD", "unsure", "The network is unsure; check z = 45.0 mm first.", (45.0,))
METAL = Flag(None, "metal", "The chest holds metal.")


def drawn_set(lad_flags=(UNSURE,)):
    def drawn(name, ring, slices, **more):
        return DrawnStructure(STRUCTURES[name], tuple(Contour(n, ring) for n in slices), STACK, drawn_as=name, **more)

    cut = Note("Lung_R", NoteKind.PARTIAL, "partial, cut off by the scan's lower end")
    structures = [
        drawn("Lung_L", square(10, 40), range(5, 25)),
        drawn("Lung_R", square(60, 90), range(20), notes=(cut,)),
        drawn("Heart", square(30, 50), range(10, 20)),
        drawn("A_LAD", square(52, 56), range(12, 18), flags=lad_flags, provenance="Learned from model-labelled scans."),
    ]
    absent = Note("SpinalCord", NoteKind.LEFT_OUT, "its density of 900 HU is not possible")
    return StructureSet(STACK, structures, "test", (absent,), (METAL,))


@pytest.fixture
def drawing():
    return drawn_set()


def notes_of(result):
    return list(map(str, result.notes))


def shaped(drawing, *structures):
    result = apply_template(drawing, Template(structures=structures))
    return result, {roi.structure.name: roi for roi in result.rois}


def test_only_the_listed_structures_are_written_and_spoken_of(drawing):
    result, rois = shaped(drawing, "Heart", {"name": "Left lung", "source": "Lung_L"})
    assert list(rois) == ["Heart", "Left lung"]
    assert rois["Left lung"].contours == drawing.rois[0].contours
    assert (result.notes, result.flags) == ((), (METAL,))


def test_the_operations_run_in_their_stated_order(drawing):
    _, rois = shaped(
        drawing,
        "Lungs",
        {"name": "Core", "source": "Lung_L", "margin_mm": -6, "write": False},
        {"name": "Rind", "source": "Lung_L", "minus": "Core"},
        {"name": "Near", "source": "Lung_L", "margin_mm": 5, "within": "Heart", "minus": "Lung_L"},
    )
    assert {name: volume_ml(roi, STACK) for name, roi in rois.items()} == pytest.approx(
        {"Lungs": 108, "Rind": 54 - 18 * 18 * 48 / 1000, "Near": (100 + np.pi * 25 / 4) * 30 / 1000}, rel=0.01
    )


def test_a_derived_structure_inherits_marks_flags_and_notes_through_hidden_steps(drawing):
    result, rois = shaped(
        drawing,
        {"name": "Wide", "source": "A_LAD", "margin_mm": 5, "write": False},
        {"name": "PRV", "source": "Wide", "minus": "Lung_R"},
    )
    for words in ("Lung_R, which is partial", f"In A_LAD: {UNSURE.message}", METAL.message, "model-labelled"):
        assert words in rois["PRV"].description
    assert [(flag.structure, flag.z_mm) for flag in result.flags] == [("PRV", (45.0,)), (None, ())]
    assert notes_of(result) == ["PRV is made from Lung_R, which is partial, cut off by the scan's lower end."]


def test_one_cause_gives_one_flag_however_many_structures_are_made_from_it(drawing):
    margins = [{"name": f"Wide{mm}", "source": "A_LAD", "margin_mm": mm} for mm in (3, 5)]
    result, rois = shaped(drawing, *margins, "A_LAD")
    assert result.flags == (UNSURE, METAL) and result["Wide5"].source_flags == (UNSURE,)
    assert "A_LAD" in rois["Wide5"].description
    result, _ = shaped(drawing, *margins)
    assert [(flag.structure, flag.source) for flag in result.flags] == [("Wide3", "A_LAD"), (None, None)]


def test_serious_notes_and_flags_come_before_routine_ones(drawing):
    usual = Note("Breast_L", NoteKind.NOT_APPLICABLE, "it was not found")
    result = replace(drawing, set_notes=(usual, *drawing.set_notes))
    assert [note.kind for note in result.notes] == [NoteKind.LEFT_OUT, NoteKind.PARTIAL, NoteKind.NOT_APPLICABLE]
    assert [each.severity for each in (*result.notes[1:], *result.flags)] == ["serious", "routine"] * 2


def test_a_flag_follows_a_renamed_structure(drawing):
    result, rois = shaped(drawing, {"name": "RIVA", "source": "A_LAD"})
    assert result.flags[0] == Flag("RIVA", "unsure", UNSURE.message, UNSURE.z_mm)
    assert rois["RIVA"].description == drawing.rois[3].description


def test_a_margin_that_leaves_the_scan_says_so(drawing):
    _, rois = shaped(drawing, {"name": "Wide", "source": "Lung_L", "margin_mm": 12})
    assert "drawn as far as the scan's lower end and upper end and field of view" in rois["Wide"].description


@pytest.mark.parametrize("key", ["source", "within", "minus"])
def test_what_needs_a_missing_structure_is_left_out_with_the_reason(drawing, key):
    result, rois = shaped(
        drawing,
        "Heart",
        {"name": "Step", "source": "Heart", "margin_mm": 3, "write": False} | {key: ["Lung_L", "SpinalCord"]},
        {"name": "PRV", "source": "Step"},
    )
    assert list(rois) == ["Heart"]
    assert notes_of(result) == [
        "PRV was left out: it needs SpinalCord, which was left out: its density of 900 HU is not possible."
    ]


def test_an_empty_result_is_left_out_but_can_be_subtracted(drawing):
    result, rois = shaped(
        drawing, {"name": "Core", "source": "A_LAD", "margin_mm": -3}, {"name": "Heart", "minus": "Core"}
    )
    assert notes_of(result) == ["Core was left out: nothing is left of A_LAD with a margin of -3 mm."]
    assert volume_ml(rois["Heart"], STACK) == pytest.approx(12, rel=0.01)


def test_a_set_of_placeholders_alone_is_refused(drawing):
    with pytest.raises(UnsafeScanError, match="Esophagus: no model in service draws it"):
        shaped(drawing, "Esophagus", {"name": "GTV", "empty": True})


def test_many_flags_do_not_push_the_note_out_of_the_description():
    description = shaped(drawn_set((UNSURE,) * 40), "A_LAD")[1]["A_LAD"].description
    assert len(description) <= 1024
    assert description.endswith("model-labelled scans.")


def test_the_labels_and_a_placeholder_reach_a_valid_file(drawing, tmp_path):
    scan = read_scan(save_images(tmp_path / "ct", make_images(STACK)))
    result, _ = shaped(
        drawing,
        {
            "name": "Cor",
            "source": "Heart",
            "color": "#0a141e",
            "type": "AVOIDANCE",
            "code": 80891009,
            "code_scheme": "SCT",
        },
        {"name": "Ring", "source": "Heart", "margin_mm": 5, "minus": "Heart"},
        {"name": "GTV", "empty": True},
    )
    write_rtstruct(path := tmp_path / "rs.dcm", scan, result.rois, model_version="test")
    report = subprocess.run([debian_tool("dciodvfy"), path], capture_output=True, text=True).stderr
    assert "RTStructureSet" in report
    assert "Error" not in report
    written = dcmread(path)
    assert [item.RTROIInterpretedType for item in written.RTROIObservationsSequence] == [
        "AVOIDANCE",
        "AVOIDANCE",
        "GTV",
    ]
    [code] = written.RTROIObservationsSequence[0].RTROIIdentificationCodeSequence
    assert (code.CodeValue, code.CodingSchemeDesignator, code.CodeMeaning) == ("80891009", "SCT", "Cor")
    assert written.ROIContourSequence[0].ROIDisplayColor == [10, 20, 30]
    assert [roi.ROIGenerationAlgorithm for roi in written.StructureSetROISequence] == ["AUTOMATIC"] * 2 + ["MANUAL"]
    volumes_ml = [volume_ml(roi, STACK) for roi in read_rois(path, scan)]
    assert volumes_ml == pytest.approx([volume_ml(roi, STACK) for roi in result.rois], rel=0.001)
