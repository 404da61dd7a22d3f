import pytest

from contournode.anatomy.catalogue import CATALOGUE
from contournode.anatomy.structures import STRUCTURES, organ_name, standard_name


@pytest.mark.parametrize(
    ("spelling", "name"),
    [
        ("L_Lung", "Lung_L"), ("Lung (right)", "Lung_R"), ("LungLt", "Lung_L"), ("Thyroid_Glnd", "Glnd_Thyroid"),
        ("S_Venacava_V", "V_Venacava_S"), ("R_Coronary_A", "A_Coronary_R"), ("Rt Humerus", "Humerus_R"),
        ("SpinalCanal", "SpinalCord"), ("Canal_Spinal", "SpinalCord"), ("Spinal cord", "SpinalCord"),
        ("AirWay_Prox", "Bronchus_Prox"), ("Rib", "Ribs"), ("Total lung", "Lungs"),
        ("Lung", None), ("Lung_LUL", None), ("Heart_PRV", None), ("Lung_L_auto", None), ("Lungs-GTV", None),
    ],
)  # fmt: skip
def test_a_clinics_spelling_is_understood(spelling, name):
    assert organ_name(spelling) == name


def test_no_spelling_means_two_structures():
    for entry in CATALOGUE.values():
        spellings = (entry.name, entry.meaning, *entry.synonyms, *entry.near_synonyms)
        assert set(map(standard_name, spellings)) == {entry.name}


def test_a_near_synonym_gives_way_to_a_true_one():
    names = ["SpinalCanal", "Cord"]
    assert [standard_name(name, among=names) for name in names] == [None, "SpinalCord"]


def test_codes_say_what_is_drawn():
    canal, spine = STRUCTURES["SpinalCord"], STRUCTURES["VBs"]
    assert (canal.code_scheme, canal.code, canal.meaning) == ("SCT", "61853006", "Spinal canal")
    assert (spine.code_scheme, spine.code, spine.meaning) == ("FMA", "13478", "Vertebral column")
