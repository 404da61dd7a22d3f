"""What a statistician is given."""

import math
import shutil

import pytest
from pydicom import dcmread

from contournode.cohort.patient_list import read_patient_list
from contournode.dose.protocol import read_protocol
from contournode.errors import ConfigError
from tests.cohort.stand_in import (
    BORN,
    NAME,
    SCANNED,
    block,
    contoured,
    hearts,
    holding,
    means,
    overview,
    patient,
    problems,
    run,
    table,
)
from tests.dose.files import PLAN, box, item

pytestmark = pytest.mark.slow


def listed(path, text):
    path.write_text(text)
    return read_patient_list(path)


def test_each_patient_has_a_row_and_each_column_an_explanation(tmp_path):
    export, output = tmp_path / "export", tmp_path / "out"
    planned = patient(export, "planned", 60)
    planned.plan_on(planned.series, {f"PTV {NAME}": block(3), "GTV-1": block(1), "Cord": block(1)})
    patient(export, "no-plan", 90)
    patient(export, "no-fractions", 90)
    patient(export, "no-dose")
    ids = listed(
        tmp_path / "ids.csv",
        "MRN,Name,arm,sex,fractions\nplanned,Doe,=A,w,\nno-plan,,B,,45\nno-fractions\nno-dose\nabsent,,C",
    )
    run(export, output, ids, metrics=("Mean[Gy]", "V95%[%]"), alpha_beta_gy=3, risk=True)
    rows = overview(output)
    assert [row["status"] for row in rows.values()] == ["measured", "measured", "problem", "no_dose", "problem"]
    expected = {"arm": "'=A", "list sex": "w", "sex": "F", "age_years": "68", "date": "2019-05-17", "plans": "X 1"}
    expected |= {"prescription_gy": "60.0", "fractions": "30", "Heart Mean[Gy]": "60.0", "Heart volume_ml": "0.6"}
    expected |= {"PTV roi": "PTV X", "PTV volume_ml": "0.216", "PTV V95%[%]": "100.0", "GTV roi": "GTV-1"}
    expected |= {"agatston": "12.5", "agatston A_LAD": "12.5"}
    assert {name: rows["planned"][name] for name in expected} == expected
    assert [rows["no-plan"][name] for name in ("fractions", "Heart Mean[Gy]", "Heart V95%[%]")] == ["45", "90.0", ""]
    assert (rows["absent"]["arm"], "Cord volume_ml" in rows["absent"]) == ("C", False)
    assert "number of fractions" in problems(output)["no-fractions"]
    assert not holding(output, NAME, BORN, "Doe,")
    dvh = table(output / "patients/planned/dvh.csv")
    assert list(dvh[0]) == ["Dose[Gy]", "Heart [%]", "A_LAD [%]", "PTV X [%]", "GTV-1 [%]"]
    assert {row["Heart [%]"] for row in dvh if float(row["Dose[Gy]"]) < 59.9} == {"100.0"}
    explained = {(row["file"], row["column"]) for row in table(output / "dictionary.csv") if row["meaning"]}
    for name in ("patients.csv", "results.csv", "problems.csv"):
        assert {(name, column) for column in table(output / name)[0]} <= explained
    ids.fractions["no-fractions"] = 30
    run(None, output, ids, alpha_beta_gy=3)
    assert (means(output)["no-fractions"], len(contoured(output))) == ("108.0", 4)
    run(export, output, alpha_beta_gy=3)
    assert (means(output)["no-fractions"], overview(output)["no-plan"]["arm"]) == ("108.0", "B")


def test_the_mean_of_part_of_an_organ_does_not_pass_for_the_organs(tmp_path):
    made, output = patient(tmp_path / "export", "a", 10), tmp_path / "out"
    to_the_edge = box((-2, 2), (-2, 2), (0, 3, 6))
    made.structures(made.series, {"Lung_L": to_the_edge, "SpinalCord": to_the_edge}, output / "corrected/a.dcm")
    run(tmp_path / "export", output, metrics=("Mean[Gy]", "Max[Gy]"))
    row = overview(output)["a"]
    assert (row["flags"], row["cut_off"]) == ("cut_off:Lung_L", "Lung_L;SpinalCord")
    assert [row[name] for name in ("Lung_L Mean[Gy]", "Lung_L Max[Gy]", "SpinalCord Mean[Gy]")] == ["", "10.0", "10.0"]


def test_a_protocol_gives_each_patient_their_verdicts(tmp_path):
    export, output = tmp_path / "export", tmp_path / "out"
    for patient_id, gy in {"low": 10, "middle": 25, "high": 40, "no-dose": None}.items():
        made = patient(export, patient_id, gy)
        made.plan_on(made.series, {"GTV": block(2)})
    patient(export, "no-target", 10)
    run(export, output)
    (tmp_path / "p.csv").write_text("structure,metric,aim,limit\nHeart,Mean[Gy],<=20,<=30\nHeart-GTV,V5Gy[cc],,<=1")
    totals = run(None, output, protocol=read_protocol(tmp_path / "p.csv"))
    verdicts = {patient_id: row["protocol verdict"] for patient_id, row in overview(output).items()}
    assert verdicts == {
        "low": "met",
        "middle": "variation",
        "high": "failed",
        "no-dose": "unknown",
        "no-target": "unknown",
    }
    assert float(overview(output)["low"]["protocol Heart-GTV V5Gy[cc]"]) == pytest.approx(0.6 - 0.048, abs=0.002)
    assert (len(table(output / "checks.csv")), totals.verdicts["unknown"]) == (10, 2)
    run(None, output)
    assert not (output / "checks.csv").exists()


def test_plans_are_added_when_they_say_so_or_the_user_does(tmp_path):
    export, output = tmp_path / "export", tmp_path / "out"
    prior = item(ReferencedSOPInstanceUID=PLAN, RTPlanRelationship="PRIOR")
    for patient_id, relations in {"course": [prior], "unrelated": []}.items():
        made = patient(export, patient_id, 50)
        made.plan_on(made.series, None, 50, groups=((25, (1,)),), RTPlanLabel="Main")
        keys = {"SOPInstanceUID": "1.9", "RTPlanLabel": "Boost", "ReferencedRTPlanSequence": relations}
        made.plan_on(made.series, None, 16, groups=((4, (1,)),), **keys)
        made.dose(16, plans=["1.9"])
    run(export, output)
    assert (means(output), list(problems(output))) == ({"course": "66.0"}, ["unrelated"])
    run(export, output, add_plans=True, alpha_beta_gy=3)
    assert means(output) == {"course": "72.4", "unrelated": "72.4"}  # 50 + 16 * (4 + 3) / 5
    row = overview(output)["course"]
    assert (sorted(row["plans"].split(" + ")), row["prescription_gy"], row["fractions"]) == (
        ["Boost", "Main"],
        "66.0",
        "29",
    )
    run(export, output)
    assert list(problems(output)) == ["unrelated"]


@pytest.fixture
def disguised(tmp_path):
    made = patient(tmp_path / "export", "0012345", 60)
    made.plan_on(made.series, {"PTV 0012345": block()}, RTPlanLabel="Lung 17.05.2019")
    patient(tmp_path / "export", "0054321", 10).ct()
    ids = listed(tmp_path / "ids.csv", "MRN,arm,seen\n0012345,A,2021-03-04\n0054321,B,\n0099999,C,")
    run(tmp_path / "export", tmp_path / "out", ids, key_file=tmp_path / "key.csv")
    return made


def test_with_pseudonyms_only_the_key_has_ids_dates_or_original_uids(tmp_path, disguised):
    output, key = tmp_path / "out", {row["patient_id"]: row for row in table(tmp_path / "key.csv")}
    label = key["0012345"]["pseudonym"]
    assert (means(output), len(problems(output)), key["0012345"]["date"]) == ({label: "60.0"}, 2, "2019-05-17")
    assert [overview(output)[label][name] for name in ("arm", "age_years", "date")] == ["A", "68", ""]
    elements = (each for path in (tmp_path / "export").iterdir() for each in dcmread(path).iterall())
    uids = {each.value for each in elements if each.VR == "UI" and "Class" not in each.keyword}
    assert not holding(output, *key, *uids, NAME, BORN, SCANNED, "2019-05-17", "17.05.2019", "2021-03-04")
    assert (tmp_path / "key.csv").stat().st_mode & 0o077 == 0
    written = dcmread(output / "patients" / label / "rtstruct.dcm")
    assert (written.PatientID, written.StudyDate) == (label, "")
    # A correction may be drawn on the study's own file, or on the real CT.
    shutil.copy(output / "patients" / label / "rtstruct.dcm", output / "corrected/set.dcm")
    run(tmp_path / "export", output, key_file=tmp_path / "key.csv")
    assert hearts(output)[label]["contours"] == "corrected"
    disguised.structures(disguised.series, {"Heart": block(4), f"GTV {NAME}": block()}, output / "corrected/set.dcm")
    run(None, output, key_file=tmp_path / "key.csv")
    assert (hearts(output)[label]["volume_ml"], contoured(output)) == ("0.384", [label])
    assert {path.parent.name for path, _ in holding(output, *key, *uids, NAME)} == {"corrected"}


def test_a_key_that_is_absent_or_spoilt_is_refused(tmp_path, disguised):
    export, output, key_file = tmp_path / "export", tmp_path / "out", tmp_path / "key.csv"
    with pytest.raises(ConfigError, match="give its key file"):
        run(export, output)
    with pytest.raises(ConfigError, match="own key file"):
        run(export, output, key_file=tmp_path / "new.csv")
    run(export, tmp_path / "plain")
    with pytest.raises(ConfigError, match="holds Patient IDs"):
        run(export, tmp_path / "plain", key_file=key_file)
    key_file.write_text(key_file.read_text().replace("0012345", "12345"))
    with pytest.raises(ConfigError, match="leading zeros"):
        run(export, output, key_file=key_file)


def test_the_users_own_key_is_used_and_only_added_to(tmp_path):
    for patient_id in ("007", "008"):
        patient(tmp_path / "export", patient_id, 10)
    (key_file := tmp_path / "key.csv").write_text(
        "Trial key\nNote;Patient ID;Pseudonym\nfirst, of two;007;T1\n", "utf-16"
    )
    for _ in range(2):
        run(tmp_path / "export", tmp_path / "out", key_file=key_file)
    title, headings, first, second = (line.split(";") for line in key_file.read_text("utf-8-sig").splitlines())
    assert (title, headings) == (["Trial key"], ["Note", "Patient ID", "Pseudonym", "date", "secret"])
    assert (first[:4], second[:2]) == (["first, of two", "007", "T1", "2019-05-17"], ["", "008"])
    assert sorted(contoured(tmp_path / "out")) == sorted(means(tmp_path / "out")) == [second[2], "T1"]


def test_each_patient_has_their_own_risk_factors(tmp_path):
    export, output = tmp_path / "export", tmp_path / "out"
    made = {each: patient(export, each, 20) for each in "abc"}
    for each in made.values():
        each.plan_on(each.series, {"GTV": block(1)})
    run(export, output)
    for name, each in made.items():
        each.structures(each.series, {"Lungs": block(4)}, output / f"corrected/{name}.dcm")
    run(None, output, listed(tmp_path / "ids.csv", "ID,Risk factors\na,none\nb,Smoker; over-63\nc,\n"), risk=True)
    a, b, c = overview(output).values()
    odds = math.exp(-4.76 + 0.138 * 20)
    for row, own in ((a, odds), (b, odds * 0.62 * 1.66)):
        assert float(row["risk Appelt 2014"]) == pytest.approx(100 * own / (1 + own), abs=0.01)
    assert (c["risk Appelt 2014"], bool(c["risk Appelt 2014 reason"]), a["risk Appelt 2014 reason"]) == ("", True, "")
    ids = listed(tmp_path / "ids.csv", "ID,Risk factors\na,diabetes\n")
    with pytest.raises(ConfigError, match="not a risk factor"):
        run(None, output, ids, risk=True)
    run(None, output, ids)
    assert overview(output)["a"]["Risk factors"] == "diabetes"


def test_a_study_in_the_export_adds_no_patient_and_hides_none(tmp_path):
    patient((export := tmp_path / "export") / "corrected", "a", 10)
    with pytest.raises(ConfigError, match="write into the export"):
        run(export, export)
    run(export, export / "shared", key_file=tmp_path / "key.csv")
    run(export, tmp_path / "out")
    assert list(overview(tmp_path / "out")) == ["a"]
