"""The table of transitions, and the words of each reason."""

import re
from collections import defaultdict
from pathlib import Path

import pytest

import contournode
from contournode.config import Config
from contournode.storage import lifecycle
from contournode.storage.actions import settings_digest
from contournode.storage.lifecycle import TRANSITIONS, Event, IllegalTransitionError
from contournode.storage.reasons import BUTTONS, COMMANDS, Cause, Reason
from contournode.storage.states import JobState
from contournode.storage.tables import Job

FACTS = ("text", "job", "gaps", "why", "earlier", "held", "total", "phase", "rule", "found", "error", "how", "tries")


def test_an_event_that_cannot_happen_changes_nothing():
    job = Job(state=JobState.DONE)
    with pytest.raises(IllegalTransitionError):
        lifecycle.apply(job, Event.CONTOURED)
    assert job.state == JobState.DONE


def test_every_state_is_reached_and_can_lead_to_done():
    following = defaultdict(set)
    for sources, target in map(TRANSITIONS.get, Event):
        for source in sources:
            following[source].add(target)

    def reached_from(state):
        found = {state}
        for _ in JobState:
            found = found.union(*map(following.get, found))
        return found

    assert reached_from(None) == {None, *JobState}
    assert all(JobState.DONE in reached_from(state) for state in JobState)


def test_nothing_else_sets_the_state_of_a_job_or_a_delivery():
    writers = {
        path.name
        for path in Path(contournode.__file__).parent.rglob("*.py")
        if re.search(r"^ *[\w., ]*\.state\b[\w., ]* = ", source := path.read_text(), re.M)
        if re.search(r"JobState|DeliveryState", source)
    }
    assert writers == {"lifecycle.py"}


@pytest.mark.parametrize("cause", sorted({*Cause} - {Cause.NONE}))
def test_every_cause_has_words_in_which_a_fact_stays_text_and_the_page_names_no_command(cause):
    reason = Reason(cause, **dict.fromkeys((*FACTS, "problems", "destinations"), "{retry}"), count=2)
    for_terminal, for_page = (reason.in_words(7, JobState.FAILED, words) for words in (COMMANDS, BUTTONS))
    assert for_terminal and "`" not in for_page
    assert for_terminal.count(" 7") == for_page.count("press")
    assert ("{retry}" in for_page) == ("{" in for_page)


def test_the_settings_change_with_a_models_files_and_not_with_how_its_path_is_spelled(tmp_path):
    def digest(folder):
        return settings_digest(Config(contouring={"thoracic_model": folder}))

    (model := tmp_path / "model").mkdir()
    before = digest(model)
    assert digest(model / ".." / "model") == before
    (model / "refine.safetensors").touch()
    assert digest(model) != before
