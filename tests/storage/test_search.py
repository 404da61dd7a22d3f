import pytest
from sqlalchemy import select

from contournode.storage.job_log import JobLog
from contournode.storage.search import Search
from contournode.storage.states import JobState
from contournode.storage.tables import Job

PATIENTS = {
    "RT-1": "Nowak^Łukasz",
    "RT-2": "Sørensen^Mette",
    "RT-3": "O'Brien^Seán",
    "RT-4": "Müller-Weiß^Zoë",
    "RT-5": "Иванов^Пётр",
    "RT/6": "Yamada^Tarou=山田^太郎",
    "RT-21": "Roe",
    "#": None,
}


@pytest.fixture(scope="module")
def job_log(tmp_path_factory):
    job_log = JobLog.upgraded(tmp_path_factory.mktemp("search") / "jobs.sqlite")
    blank = dict.fromkeys(("series_uid", "study_uid", "series_description", "source_ae_title", "source_host"), "")
    with job_log.write() as session:
        for patient_id, name in PATIENTS.items():
            session.add(Job(patient_id=patient_id, patient_name=name, state=JobState.DONE, changed_at=0, **blank))
    return job_log


@pytest.mark.parametrize(
    ("patient_id", "searches"),
    [
        ("RT-1", ["lukasz", "ŁUKASZ", "nowak, l", "rt1", "rt-1"]),
        ("RT-2", ["sorensen", "soerensen", "Sørensen^Mette"]),
        ("RT-3", ["obrien", "o'brien", "O\N{RIGHT SINGLE QUOTATION MARK}Brien", "o brien sean"]),
        ("RT-4", ["muller weiss", "mueller", "Weiß-Müller", "zoe"]),
        ("RT-5", ["иванов", "ivanov"]),
        ("RT/6", ["山田", "rt/6"]),
        ("#", ["#"]),
    ],
)
def test_a_patient_is_found_however_the_name_is_typed(job_log, patient_id, searches):
    with job_log.read() as session:
        for typed in searches:
            found = session.scalars(select(Job.patient_id).where(*Search(patient=typed).conditions)).all()
            assert found == [patient_id], typed
