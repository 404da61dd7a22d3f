import json

import pytest

from contournode.config.protocols import SHIPPED_PROTOCOLS, shipped_protocol_file
from contournode.dose.protocol import read_protocol
from contournode.errors import ConfigError
from tests.cli.running import run

HEADINGS = "structure,metric,aim,limit"


def rows(tmp_path, text, encoding="utf-8"):
    (tmp_path / "p.csv").write_bytes(text.encode(encoding))
    return [
        (each.structure, each.metric.kind, each.metric.number, str(each.aim), str(each.limit), each.fractions)
        for each in read_protocol(tmp_path / "p.csv").constraints
    ]


@pytest.mark.parametrize(
    ("text", "encoding"),
    [
        (f"{HEADINGS},fractions\nLungs-GTV,V20Gy[%],<=30,<=37.5,30-35\nLungs,CV12.5Gy[cc],,>=1500\n", "utf-8"),
        (
            "Our limits;;;;\r\n;;;;\r\nLimit;Structure ;Aim;Metric;No. of fractions;Comment\r\n"
            "≤ 37,5 %;Lungs\u2013GTV;=<30;v20 Gy [%];30 to 35;a,b\r\n;;;;\r\n≥1\u202f500 cm³;Lungs;-;CV12,5Gy[cc];\r\n",
            "utf-8-sig",
        ),
        (
            f"{HEADINGS},fx\nLungs-GTV,V20Gy[%],'<=30,<=37.50,30\u201335\nLungs,CV12.5Gy[cc],,>=1500".replace(
                ",", "\t"
            ),
            "utf-16",
        ),
        (
            "Structure;Metric;Aim;Limit;Nr of fx;Geprüft\r\n"
            "Lungs\u2013GTV;V20Gy[%];<=30;<=37,5;30\u201335;Müller\r\nLungs;CV12,5Gy[cc];;>=1\xa0500 cm³;;\r\n",
            "cp1252",
        ),
    ],
)
def test_a_protocol_reads_the_same_from_any_spreadsheet(tmp_path, text, encoding):
    assert rows(tmp_path, text, encoding) == [
        ("Lungs-GTV", "v", 20, "<=30", "<=37.5", (30, 35)),
        ("Lungs", "cv", 12.5, "None", ">=1500", None),
    ]


@pytest.mark.parametrize(
    "row",
    [
        "Heart,Mean,,<=20",
        "Heart,Mean[Gy],,20",
        "Heart,Mean[Gy],,?20",
        "Heart,Mean[Gy],,",
        "Heart,Mean[Gy],,<=2,5,x",
        "Heart,Mean[Gy],,<=2000",  # cGy
        "Heart,Mean[Gy],,<=105%",
        "Heart,Mean[Gy],,<=nan",
        "Heart,Mean[Gy],<=30,<=20",
        "Heart,Mean[Gy],>=10,<=20",
        "Heart,V20Gy[%],,<=150",
        'Lungs,CV12Gy[cc],,">=1,500"',
        'Lungs,"D1,500cc[Gy]",,<=12',
        ",Mean[Gy],,<=20",
        "Heart,Mean[Gy],,<=20,05-Mar",
        "Heart",
    ],
)
def test_a_bad_row_is_refused_by_its_line(tmp_path, row):
    with pytest.raises(ConfigError, match=r"^Line 4 of"):
        rows(tmp_path, f"{HEADINGS},fractions\nHeart,Max[Gy],,<=50\n\n{row}\n")


@pytest.mark.parametrize(
    "text",
    [
        "",
        HEADINGS,
        "Heart,Max[Gy],,<=50",
        "structure,metric,aim\nHeart,Max[Gy],<=50",
        f"{HEADINGS},limit\nHeart,Max[Gy],,<=50,<=40",
        f'{HEADINGS},note\nHeart,Max[Gy],,<=50,"6 inch\nLungs,Mean[Gy],,<=20,\n',
        "structure;metric;aim;limit\nLungs;CV12Gy[cc];;>=1.500",
    ],
)
def test_a_file_that_could_lose_or_misread_a_row_is_refused(tmp_path, text):
    with pytest.raises(ConfigError):
        rows(tmp_path, text)


@pytest.mark.parametrize(
    ("heading", "encoding"), [("\u03b1/\u03b2 (Gy)", "utf-8"), ("a/ß", "cp1252"), ("?/?", "cp1252")]
)
def test_names_and_the_heading_of_alpha_beta_survive_a_plain_csv(tmp_path, heading, encoding):
    (tmp_path / "p.csv").write_bytes(f"{HEADINGS},{heading}\nŒsophage,Mean[EQD2Gy],,<=34,10".encode(encoding))
    (row,) = read_protocol(tmp_path / "p.csv").constraints
    assert (row.structure, row.alpha_beta_gy) == ("Œsophage", 10)


def test_each_shipped_protocol_is_listed_printed_and_sourced(tmp_path, capsys):
    listed = [each["name"] for each in json.loads(run(capsys, "protocols", "--json").out)]
    assert sorted(listed) == sorted(path.stem for path in shipped_protocol_file("any").parent.iterdir())
    for name in SHIPPED_PROTOCOLS:
        (tmp_path / "copy.csv").write_text(run(capsys, "protocols", name).out)
        shipped, copy = read_protocol(name), read_protocol(tmp_path / "copy.csv")
        assert (shipped.constraints, shipped.is_shipped, copy.is_shipped) == (copy.constraints, True, False)
        assert all(each.source and each.fractions for each in shipped.constraints)
    assert "lung_sbrt_5" in run(capsys, "protocols", "lung", status=2).err
