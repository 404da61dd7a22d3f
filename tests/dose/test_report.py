import csv

import pytest

from tests.cli.running import run
from tests.dose.files import box, write_dose, write_plan, write_structures
from tests.needs import python_module

pytestmark = pytest.mark.slow

NAME = "Łukasz^Ωμέγα Иван=山田^太郎 김=محمد שלום สมชาย"
MARKUP = '#panic("x") <b>$*_'


def pdf_pages(path):
    python_module("pypdfium2")
    from pypdfium2 import PdfDocument

    return [page.get_textpage().get_text_bounded() for page in PdfDocument(path)]


@pytest.fixture
def files(tmp_path):
    person = {"PatientName": NAME, "PatientID": "ID-4711", "SpecificCharacterSet": "ISO_IR 192"}
    return [
        write_structures(tmp_path / "set.dcm", {"Heart": box(), "PTV": box(), MARKUP: box()}, **person),
        write_dose(tmp_path / "dose.dcm", **person),
        write_plan(tmp_path / "plan.dcm", ((5, (1,)),), RTPlanLabel="RUL", **person),
    ]


def test_the_chart_report_names_the_patient_only_when_asked_and_in_any_script(files, tmp_path, capsys):
    out = tmp_path / "report"
    run(capsys, "dose", *files, "--protocol", "lung_sbrt_5", "-o", out, "--name-patient", status=3)
    pages, html = pdf_pages(out / "report.pdf"), (out / "report.html").read_text()
    wanted = ("Łukasz", "Ωμέγα", "Иван", "สมชาย", "ID-4711", "RUL", "second-hand", "unknown", "Signature")
    assert [word for word in wanted if word not in " ".join(pages) or word not in html] == []
    assert len(pages) <= 2
    for letter in "山김":  # whether or not this machine has their fonts
        assert letter in html
        assert letter in pages[0] or f"U+{ord(letter):X}" in pages[0]
    assert "Heart" in {row["structure"] for row in csv.DictReader((out / "protocol.csv").open(encoding="utf-8-sig"))}

    run(capsys, "dose", *files, "-o", out)
    text = " ".join(pdf_pages(out / "report.pdf"))
    assert MARKUP in text
    assert not (out / "protocol.csv").exists()
    written = [text, *(path.read_text("utf-8") for path in out.glob("*") if path.suffix in (".html", ".csv", ".svg"))]
    assert not any(word in each for each in written for word in ("Łukasz", "4711"))


def test_a_character_that_no_font_has_is_given_by_its_number_with_a_warning(tmp_path, capsys):
    person = {"PatientName": "Ana\U00018b05^Zoë", "SpecificCharacterSet": "ISO_IR 192"}  # Khitan
    files = (
        write_structures(tmp_path / "set.dcm", {"A\x01B": box()}, **person),
        write_dose(tmp_path / "d.dcm", **person),
    )
    run(capsys, "dose", *files, "-o", tmp_path / "report", "--name-patient")
    text = pdf_pages(tmp_path / "report" / "report.pdf")[0]
    assert [words for words in ("Ana[U+18B05], Zoë", "no font", "A\\x01B") if words not in text] == []


@pytest.mark.parametrize(("name", "start"), [("chart.pdf", b"%PDF"), ("chart.html", b"<!doctype")])
def test_a_report_may_be_one_file(files, tmp_path, capsys, name, start):
    run(capsys, "dose", *files, "-o", tmp_path / name)
    assert (tmp_path / name).read_bytes().lower().startswith(start.lower())
