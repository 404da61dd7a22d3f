"""What a template says, and its mistakes as the config file reports them."""

import pytest

from contournode.anatomy.structures import Structure
from contournode.anatomy.targets import fills, target_kind
from contournode.config import load_config
from contournode.errors import ConfigError


def load(tmp_path, structures, more=""):
    (tmp_path / "node.toml").write_text(f"[templates.lung]\n{more}\nstructures = [{structures}]\n", encoding="utf-8")
    return load_config(tmp_path / "node.toml").templates["lung"]


def test_a_renamed_structure_keeps_its_colour_type_and_code(tmp_path):
    label = load(tmp_path, '{ name = "Skin", source = "Body" }').labels["Skin"]
    assert (label.name, label.color, label.interpreted_type, label.code) == ("Skin", (0, 200, 90), "EXTERNAL", "256135")


def test_only_an_unchanged_structure_keeps_its_code(tmp_path):
    labels = load(
        tmp_path,
        """ "Lungs", { name = "PRV", source = "SpinalCord", margin_mm = 5 }, { name = "PTV_60", empty = true },
        { name = "Lungs-Heart", source = "Lungs", minus = "Heart" }, { name = "Heart", code = "" } """,
    ).labels
    assert {name: (label.code, label.interpreted_type) for name, label in labels.items()} == {
        "Lungs": ("68877", "ORGAN"),
        "PRV": ("", "AVOIDANCE"),
        "PTV_60": ("", "PTV"),
        "Lungs-Heart": ("", "ORGAN"),
        "Heart": ("", "ORGAN"),
    }


def test_it_knows_what_the_models_must_draw_and_which_rois_are_theirs(tmp_path):
    template = load(
        tmp_path,
        """{ name = "A_LAD", write = false }, { name = "Cord", source = "SpinalCord", write = false },
        { name = "Myelon", source = "Cord" }, { name = "Heart", margin_mm = 2 }, { name = "Herz", source = "Heart" },
        "Thymus" """,
        'extra_structures = ["Thymus"]',
    )
    assert template.needs == {"SpinalCord", "Heart", "Thymus"}
    assert template.roi_names == {"Myelon": "SpinalCord", "Thymus": "Thymus"}


@pytest.mark.parametrize(
    ("structures", "words"),
    [
        ('"Hart"', r"no model draws Hart \(the nearest name is Heart"),
        ('"LAD"', 'source = "A_LAD"'),
        ('{ name = "Trachea", source = "Heart" }', "another organ"),
        ('{ name = "Kidney_L", source = "Heart" }', "another organ"),
        ('{ name = "Liver_auto", source = "Lung_R" }', "another organ"),
        ('{ name = "Heart", margin_mm = { left = 60 } }', "from -50 to 50"),
        (
            '{ name = "Heart", margin_mm = { lft = 6 } }',
            "nearest valid one is .*margin_mm.left",
        ),
        ('"Heart", "GTV"', "no model draws GTV.*empty = true"),
        ('{ name = "PRV", source = "Cord", margin_mm = 5 }', "nearest name is SpinalCord"),
        ('{ name = "A", source = "B" }, { name = "B", source = "Heart" }', "list B before it"),
        ('"Heart", { name = "HEART", source = "Heart" }', "two structures are called HEART"),
        ('"Heart", { name = "GTV", empty = true, margin_mm = 5 }', "takes no source"),
        ('{ name = "GTV", empty = true }', "writes no contour"),
        ("", "writes no contour"),
        ('{ name = "Left Lung", source = "Lung_R" }', "another organ"),
        ('{ name = "Rind", source = "Heart", minus = "Heart" }', "also loses it"),
        ('"Body", { name = "Skin", source = "Body" }', "both of type EXTERNAL"),
        ('{ name = "Heart", margin = 5 }', "nearest valid one is templates.lung.structures.margin_mm"),
        ('{ name = "Heart", colour = "#ff0000" }', "nearest valid one is templates.lung.structures.color"),
        ('{ name = "Heart", margin_mm = 51 }', "from -50 to 50"),
        ('{ name = "Heart", margin_mm = nan }', "from -50 to 50"),
        ('{ name = "Heart", margin_mm = true }', "from -50 to 50"),
        ('{ name = "Heart", color = [1, 2, 300] }', "0 to 255"),
        ('{ name = "Heart", type = "ORGN" }', "'ORGAN'"),
        ('{ name = "Heart", code = "T-32000" }', "give its code_scheme"),
        ('{ name = "Heart", code_scheme = "SCT" }', "needs a code"),
        ('{ name = "Rückenmark", source = "SpinalCord" }', "without accents"),
    ],
)
def test_a_mistake_is_reported_when_the_file_loads(tmp_path, structures, words):
    with pytest.raises(ConfigError, match=words) as error:
        load(tmp_path, structures)
    assert "templates.lung" in str(error.value)


@pytest.mark.parametrize("name", ["Scapula_L", "Larynx", "Thymus", "Hart"])
def test_no_advice_puts_one_organ_under_anothers_name(tmp_path, name):
    with pytest.raises(ConfigError) as error:
        load(tmp_path, f'"{name}"')
    assert "source" not in str(error.value).removeprefix(f"In {tmp_path}")


def test_a_thousand_structures_get_a_short_error(tmp_path):
    with pytest.raises(ConfigError, match="more than 100 structures") as error:
        load(tmp_path, ", ".join(f'{{ name = "P{n}", empty = true }}' for n in range(1000)))
    assert len(str(error.value)) < len(str(tmp_path)) + 120


def test_a_placeholder_is_a_target_only_if_its_name_says_that_it_is_one(tmp_path):
    types = dict.fromkeys(["Lungs-GTV", "Lungs-PTV", "Lung_minus_CTV", "Heart_in_PTV", "NonPTV", "Cavity"], "ORGAN")
    types |= {"ITV": "CTV", "iGTV": "GTV", "PTV-GTV": "PTV", "Boost_PTV": "PTV", "CTVn_1": "CTV"}
    labels = load(tmp_path, '"Heart", ' + ", ".join(f'{{ name = "{name}", empty = true }}' for name in types)).labels
    assert {name: labels[name].interpreted_type for name in types} == types


@pytest.mark.parametrize(
    ("name", "stated", "kind"),
    [
        ("GTV-1", "ORGAN", "GTV"), ("gtvn 4R", "", "GTV"), ("Tumor_c00", "GTV", "GTV"), ("Lt-GTV", "GTV", "GTV"),
        ("Lung tumour", "GTV", "GTV"), ("RUL GTV", "", "GTV"), ("PTV", "GTV", "PTV"), ("ITV", "CTV", "ITV"),
        ("Lungs-GTV", "GTV", None), ("Lungs_GTV", "ORGAN", None), ("GTV+2cm", "", None), ("zGTV", "", None),
        ("GTV_opt", "CONTROL", None), ("GTVn_4R+7", "GTV", "GTV"), ("GTVn_4R+7", "", "GTV"), ("GTV1+2", "", "GTV"),
        ("GTV+5", "", None), ("GTV1+5mm", "", None), ("zGTV", "GTV", "GTV"), ("GTV+2", "GTV", "GTV"),
        ("Recurring GTV", "", "GTV"), ("PTV_ring", "PTV", None), ("PTVring", "GTV", None), ("Heart", "GTV", None),
        ("RUL-GTV", "ORGAN", "GTV"), ("Lt-GTV2", "", "GTV"), ("PET-GTV", "", "GTV"), ("Skin-PTV", "", None),
    ],
)  # fmt: skip
def test_a_clinics_target_is_found_by_its_type_or_name(name, stated, kind):
    assert target_kind(Structure(name, name, "", (0, 0, 0), interpreted_type=stated)) == kind


def test_an_itv_comes_out_of_the_lungs_only_if_it_is_typed_gtv():
    itvs = [Structure("ITV", "ITV", "", (0, 0, 0), interpreted_type=stated) for stated in ("GTV", "CTV", "")]
    assert [fills(itv, "GTV") for itv in itvs] == [True, False, False]


def test_names_that_the_node_has_since_learned_keep_their_meaning_in_a_template(tmp_path):
    template = load(
        tmp_path,
        """{ name = "Trachea", empty = true }, { name = "Aorta", source = "A_Aorta_Asc" },
        { name = "Chestwall_L", source = "Lung_L", margin_mm = 20, minus = "Lung_L" },
        { name = "Heart_Base", source = ["Atrium_R", "V_Venacava_S"] }, { name = "Heart_LAD", source = "A_LAD" }""",
    )
    assert template.needs == {"A_Aorta_Asc", "Lung_L", "Atrium_R", "V_Venacava_S", "A_LAD"}


def test_nine_templates_are_shipped_and_one_of_the_same_name_wins(tmp_path):
    shipped = load_config(None).templates
    breasts = ["breast_left", "breast_right"]
    assert list(shipped) == [
        "lung",
        "lung_sbrt",
        "esophagus",
        *breasts,
        *(f"{name}_nodes" for name in breasts),
        "cardiac",
        "all",
    ]
    for template in shipped.values():
        written = [template.labels[entry.name] for entry in template.structures if entry.write]
        assert len({label.color for label in written}) == len(written), template.called
        assert template.description and max(len(label.name) for label in written) <= 16
    assert load(tmp_path, '"Heart"').needs == {"Heart"}


def test_a_template_extends_another(tmp_path):
    template = load(
        tmp_path,
        """{ name = "Inner", source = "Body", margin_mm = -3, write = false }, { name = "Heart", within = "Inner" },
        { name = "SpinalCord_PRV05", source = "SpinalCord", margin_mm = 4 }, "Liver" """,
        'extends = "lung"\nwithout = ["SpinalCord", "A_LAD"]',
    )
    base = [entry.name for entry in load_config(None).templates["lung"].structures]
    written = {entry.name: entry for entry in template.structures if entry.write}
    assert list(written) == [name for name in base if name not in ("SpinalCord", "A_LAD")] + ["Liver"]
    assert written["SpinalCord_PRV05"].margin_mm.left == 4
    assert "SpinalCord" in template.needs and "A_LAD" not in template.needs


@pytest.mark.parametrize(
    ("more", "words"),
    [
        ('extends = "lung_sbr"', "nearest valid one is 'lung_sbrt'"),
        ('extends = "cardiac"\nwithout = "Liver"', "in lung, without names Liver"),
        ('without = "Liver"', "name that one in extends"),
        ('extends = "b"\n[templates.b]\nextends = "lung"', "in a circle"),
        ('label = "A label that is too long"', "1 to 16"),
        ('name = "{scan.__class__}"', "the fields are"),
    ],
)
def test_a_mistake_in_its_own_keys_is_reported(tmp_path, more, words):
    with pytest.raises(ConfigError, match=words):
        load(tmp_path, '"Heart"', more)
