"""The record from DICOM files, with the dose that is then read."""

import numpy as np
import pytest

from contournode.dose.grids import read_dose
from contournode.errors import ContournodeError
from contournode.formats.dicom.rtdose import VARIAN_PLAN_CLASS
from contournode.record.headers import read_objects
from contournode.record.patient import patient_record
from contournode.record.reasons import RecordError, RecordReason
from tests.dose.files import PLAN, box, item, slope, write_dose, write_plan, write_structures
from tests.needs import shared_data

MIDDLE = np.zeros((1, 3))


def test_a_file_for_each_plane_is_stacked_in_any_order(tmp_path):
    for name, height_mm in enumerate((10, -20, 0, 20, -10)):
        write_dose(tmp_path / str(name), heights_mm=[height_mm], SeriesInstanceUID="1.7", GridFrameOffsetVector=None)
    points = np.random.default_rng(0).uniform(-15, 15, (20, 3))
    np.testing.assert_allclose(read_dose(tmp_path).at(points), slope(*points.T), atol=0.002)


def test_varians_own_plan_class_is_a_plan_and_its_set_up_fields_are_no_beams(tmp_path):
    write_plan(tmp_path / "plan", [(10, [1, 2, 3])], units={1: 120, 2: 110}, SOPClassUID=VARIAN_PLAN_CLASS)
    for beam in (1, 2):
        write_dose(tmp_path / str(beam), 15, summation="BEAM", group=1, beams=[beam])
    dose = read_dose(tmp_path).as_eqd2(3)
    assert (dose.at(MIDDLE), dose.cautions) == (pytest.approx([36]), ())


def test_an_overview_has_the_fractions_that_it_says(tmp_path):
    overview = [item(RTPlanLabel="LUNG", NumberOfFractionsIncluded=5)]
    write_dose(tmp_path / "dose", 10, summation="PLAN_OVERVIEW", PlanOverviewSequence=overview)
    assert read_dose(tmp_path).as_eqd2(3).at(MIDDLE) == pytest.approx([10])
    with pytest.raises(ContournodeError, match="5 fractions"):
        read_dose(tmp_path).as_eqd2(3, 30)
    write_plan(tmp_path / "plan")
    assert read_dose(tmp_path).source.has(RecordReason.SOME_FRACTIONS)
    with pytest.raises(ContournodeError, match="whole course"):
        read_dose(tmp_path).as_eqd2(3)


def test_each_plan_of_a_course_is_converted_with_its_own_fractions(tmp_path):
    for uid, fractions, gy in ((PLAN, 25, 50), ("1.9", 2, 16)):
        write_plan(tmp_path / f"plan{uid}", [(fractions, [1])], SOPInstanceUID=uid)
        write_dose(tmp_path / f"dose{uid}", gy, plans=[uid])
    expected = pytest.approx([50 + 16 * (8 + 3) / 5])
    assert read_dose(tmp_path, add_plans=True).as_eqd2(3).at(MIDDLE) == expected
    write_dose(tmp_path / "sum", 66, summation="MULTI_PLAN", plans=[PLAN, "1.9"])
    assert read_dose(tmp_path).as_eqd2(3).at(MIDDLE) == expected
    # This sum has only half of the first plan, so the plans' own doses do not make it up.
    write_dose(tmp_path / "sum", 41, summation="MULTI_PLAN", plans=[PLAN, "1.9"])
    assert read_dose(tmp_path).at(MIDDLE) == pytest.approx([41])
    with pytest.raises(ContournodeError, match="number of fractions"):
        read_dose(tmp_path).as_eqd2(3)


def test_of_a_whole_export_only_the_plan_on_the_sets_own_ct_is_read(tmp_path):
    for series_uid, gy in (("1.1", 40), ("1.2", 50), ("1.3", None)):
        study = item(RTReferencedSeriesSequence=[item(SeriesInstanceUID=series_uid)])
        drawn_on = {"ReferencedFrameOfReferenceSequence": [item(RTReferencedStudySequence=[study])]}
        write_structures(tmp_path / series_uid, {"Heart": box()}, SOPInstanceUID=f"{series_uid}.1", **drawn_on)
        if gy:
            write_plan(tmp_path / f"plan{gy}", structure_set=f"{series_uid}.1", SOPInstanceUID=f"{series_uid}.2")
            write_dose(tmp_path / f"dose{gy}", gy, plans=[f"{series_uid}.2"])
    assert [read_dose(tmp_path, structures=tmp_path / uid).at(MIDDLE)[0] for uid in ("1.1", "1.2")] == pytest.approx(
        [40, 50]
    )
    assert read_dose(tmp_path, structures=tmp_path / "1.1").source.has(RecordReason.OTHER_PLANS)
    with pytest.raises(RecordError) as refusal:
        read_dose(tmp_path, structures=tmp_path / "1.3")
    assert refusal.value.reason == RecordReason.OTHER_CT


def test_a_real_export_whose_references_and_names_an_anonymiser_changed():
    files = [*shared_data("dose/LUNG1-002").iterdir(), *sorted(shared_data("contoured/LUNG1-002/ct").iterdir())[:3]]
    record = patient_record(read_objects(files))
    course, (structures,) = record.course(), record.structure_sets
    assert (course.label, [note.reason for note in course.notes]) == ("1deel1", [RecordReason.PLAN_ASSUMED])
    assert record.drawn_on(structures).uids == (record.planning_ct(course).uid,)
    assert "GTV" in dict(structures.targets)
