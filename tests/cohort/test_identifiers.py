from dataclasses import replace

import pytest
from pydicom import dcmread

from contournode.cohort.identifiers import Alias, age_years, name_remover, remove_identifiers
from contournode.cohort.kept import write_object
from contournode.formats.dicom.completeness import is_projection
from contournode.formats.dicom.files import is_dicom, read_file, read_header
from contournode.record.headers import read_object
from contournode.record.objects import DoseHeader, PlanHeader
from tests.ct_files import make_images
from tests.dose.files import item
from tests.needs import shared_data

OWN_ID = Alias("123", "123")


@pytest.mark.parametrize(
    ("name", "text", "left"),
    [
        ("Müller^Jo", "MULLER_boost jo Joint", "X_boost X Joint"),
        ("Featherstonehaugh^Al", "FeatherstonLung", "XLung"),
        ("山田^太郎", "山田肺", "X肺"),
        ("Lung^Wei", "Lung_L", "Lung_L"),
    ],
)
def test_a_name_is_known_as_people_type_it(name, text, left):
    assert name_remover(item(PatientName=name), OWN_ID)(text) == left


def test_a_name_goes_from_wherever_it_hides_and_a_mip_stays_one(tmp_path):
    image = make_images(PatientName="Secret^Max", SeriesDescription="Secret Max IP", ImageComments="for SECRET")[0]
    image.private_block(0x0029, "A vendor", create=True).add_new(0x10, "OB", b"Secret")
    image.OriginalAttributesSequence = [item(ModifiedAttributesSequence=[item(PatientName="Secret")])]
    image.ReferencedStudySequence = [item(StudyDescription="Secret")]
    image.file_meta.SourceApplicationEntityTitle, image.preamble = "SECRET", b"Secret".ljust(128)
    write_object(path := tmp_path / "image.dcm", remove_identifiers(image, OWN_ID))
    assert b"secret" not in path.read_bytes().lower()
    assert is_projection(dcmread(path))


@pytest.mark.parametrize(
    ("keys", "years"),
    [
        ({"PatientBirthDate": "19510518", "PatientAge": "068Y"}, 67),
        ({"PatientBirthDate": "19000101", "PatientAge": "068Y"}, 68),
        ({"PatientAge": "030M"}, 2),
        ({"PatientAge": "000Y"}, None),
    ],
)
def test_the_age_is_that_on_the_day_of_the_scan(keys, years):
    assert age_years(item(StudyDate="20190517", **keys)) == years


@pytest.mark.slow
def test_real_plans_and_doses_say_the_same_to_the_record_without_their_names(tmp_path):
    def without_text(header):
        return replace(header, person=None, label="", **({"name": ""} if isinstance(header, PlanHeader) else {}))

    files = [path for path in shared_data("dose").rglob("*.dcm") if is_dicom(path)]
    kept = [path for path in files if read_header(path).get("Modality") in ("RTPLAN", "RTDOSE")][:12]
    assert {type(read_object(path)) for path in kept} == {PlanHeader, DoseHeader}
    for path in kept:
        write_object(tmp_path / "copy.dcm", remove_identifiers(read_file(path), OWN_ID, for_good=True))
        assert without_text(read_object(tmp_path / "copy.dcm")) == without_text(read_object(path))
