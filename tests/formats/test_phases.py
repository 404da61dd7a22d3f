import pytest
from pydicom import Dataset

from contournode.formats.dicom.phases import phase_of, phases_averaged, why_not_a_cycle


@pytest.mark.parametrize(
    ("description", "phase"),
    [
        ("T=50%,PR=44% -> 54%,AR(cm)=1.15 -> 1.53", "50%"),
        ("T=0%,PR=96% - 5%", "0%"),
        ("Ave-IP(10) 0%_10%_20%", "average"),
        ("4DCT 2.0 B30f 25% Ex", "25% Ex"),
        ("RespLow 3.0 Br38 100% In", "100% In"),
        ("Thorax Ex 40%", "40% Ex"),
        ("4D 3.0 Qr40 Average CT 0% - 90%", "average"),
        ("t-AvgIP", "average"),
        ("P4^P113^S303^I10349, Gated, 40.0%B", "40%"),
        ("Gated, 12.5%, iDose (3)", "12.5%"),
        ("Gated, 50,0%A", "50%"),
        ("T=12,5%", "12.5%"),
        ("Resp 3,0 B30f 60,00% Ex", "60% Ex"),
        ("S303^I10349,0%", "0%"),
        ("CT_AVG", "average"),
        ("4DCT AIP", "average"),
        ("CT_30", "30%"),
        ("Phase 70", "70%"),
        ("Lung 50% inspiration", "50%"),
        ("Chest 2.5mm ASIR 40%", None),
        ("Thorax 0-90%", None),
        ("Untagged", None),
        ("Wave 3.0 B30f", None),
        ("Arterial phase 2mm", None),
        ("", None),
    ],
)
def test_a_phase_is_read_from_the_description(description, phase):
    header = Dataset()
    header.SeriesDescription = description
    assert phase_of(header) == phase


@pytest.mark.parametrize(
    ("attributes", "phase"),
    [
        ({"NominalPercentageOfRespiratoryPhase": 30.0}, "30%"),
        ({"ImageComments": " 60% Amplitude"}, "60%"),
        ({"ImageType": ["DERIVED", "SECONDARY", "AXIAL", "MEAN"]}, "average"),
        ({"ImageType": ["DERIVED", "SECONDARY", "REFORMATTED", "AVERAGE"]}, None),
        ({"ImageType": ["DERIVED", "SECONDARY", "REFORMATTED", "AVERAGE"], "SeriesDescription": "T=50%"}, "50%"),
        ({"ImageType": ["DERIVED", "SECONDARY", "REFORMATTED", "AVERAGE"], "SeriesDescription": "Ave-IP"}, "average"),
        ({"DerivationDescription": "AverageIntensity"}, "average"),
    ],
)
def test_or_from_other_attributes(attributes, phase):
    header = Dataset()
    header.update(attributes)
    assert phase_of(header) == phase


def test_a_whole_breath_is_told_from_part_of_one():
    tenths = [f"{percent}%" for percent in range(0, 100, 10)]
    assert not any(map(why_not_a_cycle, (tenths, tenths[::2], ["0% In", "50% In", "100% In", "50% Ex"])))
    assert all(map(why_not_a_cycle, ([], ["50%"], tenths[:-1], tenths[:3] + tenths[4:], ["0% In", "50% In"])))
    assert all(map(why_not_a_cycle, (["0%", "50%"], ["100% In", "0% Ex"])))
    assert why_not_a_cycle(["0% Ex", "25% In", "50% In", "50% Ex", "25% Ex"])
    assert why_not_a_cycle(tenths[::2], expected=10) and not why_not_a_cycle(tenths, expected=10)


@pytest.mark.parametrize(
    ("description", "count"),
    [("Ave-IP(10) 0%-90%", 10), ("AVG 0%_20%_40%_60%_80%", 5), ("Average CT 0% - 90%", 0), ("T=50%", 0)],
)
def test_an_average_may_say_how_many_phases_there_are(description, count):
    header = Dataset()
    header.SeriesDescription = description
    assert phases_averaged(header) == count
