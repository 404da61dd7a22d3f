import pytest

from contournode.cohort.patient_list import read_patient_list
from contournode.errors import ConfigError


@pytest.mark.parametrize(
    "text",
    [
        "007\n0012\nA-3",
        "\r\n 007\u00a0\r\n\r\n0012\r\n007\r\nA-3\r\n",
        "007\r0012\rA-3\r",
        'Patient ID\n\'007\n"=""0012"""\nA-3\n',
        "# From the registry\n007,,\n0012,,\nA-3,,\n,,\n",
        "```text\n007\n0012\nA-3\nTotal: 3\n```\n",
        "| MRN | fractions |\n|---|--:|\n| 007 | 600 |\n| 0012 | 600 |\n| A-3 | |\n| Grand Total | 1200 |\n",
        "sep=;\nLung study;\n;\nID;MRN\n1;007\n2;0012\n3;A-3\n",
        'Name,patient_id\n"Doe; J",007\n"Roe,\nR",0012\nName,patient_id\nPoe,A-3\n',
        "\tPatientID\tNote\n\t007\ta, b\n\t0012\n\tA-3\t\n",
    ],
)
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_ids_are_text_however_the_list_was_saved(tmp_path, text, encoding):
    (tmp_path / "ids.csv").write_bytes(text.encode(encoding))
    assert list(read_patient_list(tmp_path / "ids.csv").rows) == ["007", "0012", "A-3"]


@pytest.mark.parametrize(
    ("name", "text", "cause"),
    [
        ("ids.csv", "007\n1,23457E+11;\n", "Line 2.*took for a number"),
        ("ids.csv", "1,007\n2,0012\n", "several columns"),
        ("ids.csv", "PatientID,Patient ID\n1,2\n", "two headings"),
        ("ids.csv", "Patient ID\n", "no patient"),
        ("ids.csv", '007\n"0012\nA-3\n', "cannot be a Patient ID"),
        ("ids.csv", "Patient IDs\nP1, P2, P3\nP4\n", "Line 2.*'P2' under no heading"),
        ("ids.csv", "ID,Arm\nP1,A\n,B\n", "Line 3.*no Patient ID"),
        ("ids.csv", "P1\nID\nP2\n", "Line 1.*above the heading"),
        ("ids.csv", "ID,fractions\nP1,30+5\n", "Line 2.*whole number"),
        ("ids.csv", "ID,fractions\nP1,30\nP1,5\n", "Line 3.*other fractions"),
        ("ids.csv", "Arm,ID\nA,1\nB,7\nTotal,2\n", "Line 4.*a total"),
        ("ids.xlsx", "PK", "workbook"),
    ],
)
def test_a_list_in_doubt_is_refused(tmp_path, name, text, cause):
    (tmp_path / name).write_text(text)
    with pytest.raises(ConfigError, match=cause):
        read_patient_list(tmp_path / name)


def test_the_users_columns_are_kept_and_a_repeated_patient_loses_no_value(tmp_path):
    (path := tmp_path / "ids.csv").write_text("#;MRN;Arm;No. of fractions\n1;007;A;30,0\n2;008;B;NA\n3;007;C;\n")
    found = read_patient_list(path)
    assert found.rows == {"007": {"#": "1; 3", "Arm": "A; C"}, "008": {"#": "2", "Arm": "B"}}
    assert found.fractions == {"007": 30}


def test_columns_that_identify_a_patient_are_known_by_heading_or_by_value(tmp_path):
    (path := tmp_path / "ids.csv").write_text(
        "Patient ID,Surname,DOB,Last seen,Note,Trial ID,Event,BMI\nA1234,Doe,,3 Mar 2021,see A1234,T1,1,24.5"
    )
    found = read_patient_list(path)
    assert found.withheld(has_pseudonyms=False) == ["Surname", "DOB"]
    assert found.withheld(has_pseudonyms=True) == ["Surname", "DOB", "Last seen", "Note", "Trial ID"]


def test_a_name_under_a_longer_heading_and_another_patients_id_are_withheld(tmp_path):
    (path := tmp_path / "ids.csv").write_text(
        "MRN,Pt name,Patient last name,Drug name,Matched to\nA1234,Doe,Doe,x,B5678\nB5678,Roe,Roe,y,\n"
    )
    assert read_patient_list(path).withheld(has_pseudonyms=True) == ["Pt name", "Patient last name", "Matched to"]
