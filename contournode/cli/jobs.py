"""`contournode jobs` and its subcommands. They work on the job log itself, whether or not the node is running."""

import getpass
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import TYPE_CHECKING, Annotated, Any

import typer

from contournode.cli.job_doses import ReportOption, doses, print_dose, save_dose_files
from contournode.cli.listing import read_list
from contournode.cli.options import ConfigOption, JsonOption, pass_down
from contournode.cli.printing import figure, plain, print_fitted, print_json, print_table, short_time, terminal_width
from contournode.config import Config, load_config
from contournode.errors import ConfigError, ContournodeError
from contournode.storage.data_folder import DataFolder
from contournode.storage.reasons import Cause
from contournode.storage.states import SCORES, Action, JobState

if TYPE_CHECKING:
    from sqlalchemy.orm import Session

    from contournode.storage.job_log import JobLog
    from contournode.storage.tables import Job

app = typer.Typer()
app.command()(doses)

_SCORE_HEADINGS = ("STRUCTURE", "SCORE", "MEANING", "REVIEWER")

JobId = Annotated[int, typer.Argument(metavar="ID", help="The job's number, as `contournode jobs` lists it.")]
JobIds = Annotated[list[int] | None, typer.Argument(metavar="[ID]...", help="As `contournode jobs` lists them.")]
StateOption = Annotated[JobState | None, typer.Option(case_sensitive=False, help="The jobs in this state.")]


@app.callback(invoke_without_command=True)
def jobs(
    context: typer.Context,
    config: ConfigOption = None,
    as_json: JsonOption = False,
    state: StateOption = None,
    patient: Annotated[str, typer.Option(metavar="WORDS", help="Parts of the patient's ID or name.")] = "",
    limit: Annotated[
        int | None, typer.Option(min=0, max=10**9, help="The latest so many; 0 for all. [default: 50, or 1000 as JSON]")
    ] = None,
) -> None:
    """List the jobs, or show, retry, resend, cancel or score them."""
    if context.invoked_subcommand:
        if patient:
            raise ConfigError("--patient only lists jobs; give their IDs to act on them.")
        pass_down(context, config=config, as_json=as_json, state=state)
        return
    from contournode.storage import reports
    from contournode.storage.search import Search

    settings = load_config(config)
    data, search = DataFolder(settings.data_dir), Search(state, patient)
    limit = (1000 if as_json else 50) if limit is None else limit
    found = read_list(
        settings, partial(reports.list_jobs, data=data, search=search, limit=limit + 1 if limit else None)
    )
    if as_json:
        print_json(found[-limit:])
    elif found:
        _print_list(found[-limit:])
    else:
        print(plain(f"No {f'{state} ' if state else ''}jobs{' of that patient' * bool(patient)} in {data.root}."))
    if len(found) > limit > 0:
        print(f"These are the latest {limit}; --limit 0 lists all.", file=sys.stderr)


@app.command()
def show(
    job_id: JobId, dose_files: ReportOption = None, config: ConfigOption = None, as_json: JsonOption = False
) -> None:
    """Show a job's timeline, result, flags, deliveries, corrections and dose."""
    from contournode.storage import actions, reports

    settings = load_config(config)
    with _opened(job_id, settings) as (session, job):
        report = reports.describe(session, job, DataFolder(settings.data_dir))
        report["actions"] = actions.possible(job, settings)
        if dose_files:
            save_dose_files(dose_files, session, job)
    if as_json:
        print_json(report)
    else:
        _print_details(report)
        print_dose(report["dose"])


@app.command()
def retry(
    job_ids: JobIds = None,
    state: StateOption = None,
    allow_gaps: Annotated[
        bool, typer.Option("--allow-gaps", help="Contour although images are missing or the transfer was cut off.")
    ] = False,
    right_patient: Annotated[
        bool,
        typer.Option(
            "--right-patient",
            help="The scan came again under another patient, but this job's is right. The other job then fails.",
        ),
    ] = False,
    yes: Annotated[bool, typer.Option("--yes", "-y", help="Do not ask when an approved set has come back.")] = False,
    config: ConfigOption = None,
    as_json: JsonOption = False,
) -> None:
    """Contour jobs' images again."""
    if right_patient and not job_ids:
        raise ConfigError("--right-patient is said of one job at a time; give its ID.")
    action = Action.CONFIRM_PATIENT if right_patient else Action.RETRY_WITH_GAPS if allow_gaps else Action.RETRY
    _change(job_ids, state, load_config(config), as_json, action, None if yes else _confirm_replacing)


@app.command()
def resend(
    job_ids: JobIds = None, state: StateOption = None, config: ConfigOption = None, as_json: JsonOption = False
) -> None:
    """Send each job's result to the destinations that lack it or, when none does, to all again."""
    _change(job_ids, state, load_config(config), as_json, Action.RESEND)


@app.command()
def cancel(
    job_ids: JobIds = None, state: StateOption = None, config: ConfigOption = None, as_json: JsonOption = False
) -> None:
    """Stop jobs, or dismiss those that failed."""
    _change(job_ids, state, load_config(config), as_json, Action.CANCEL)


_SCALE = "; ".join(f"{value} {meaning}" for value, meaning in SCORES.items())


@app.command(help=f"Score a job's structures as the node drew them: {_SCALE}.")
def score(
    job_id: JobId,
    scores: Annotated[
        list[str], typer.Argument(metavar="STRUCTURE=SCORE...", help="As in Heart=5, or A_LAD=none to remove.")
    ],
    reviewer: Annotated[str, typer.Option(metavar="NAME", help="Whose scores. [default: your login name]")] = "",
    config: ConfigOption = None,
    as_json: JsonOption = False,
) -> None:
    from contournode.storage import audit, reports
    from contournode.storage.scores import record

    given = {}
    for text in scores:
        name, _, value = text.rpartition("=")
        if not name or value not in ("none", *map(str, SCORES)):
            raise ConfigError(f"{text} is not a structure with a score from 1 to 5; write it as in Heart=4.")
        given[name] = None if value == "none" else int(value)
    try:
        reviewer = plain(reviewer.strip() or getpass.getuser())
    except (KeyError, OSError):  # which of the two depends on Python's version
        raise ConfigError("This user has no login name; say whose scores these are with --reviewer.") from None
    settings = load_config(config)
    with _opened(job_id, settings) as (session, job):
        record(job, given, reviewer=reviewer)
        audit.record(session, audit.Who.at_the_terminal(), "scored", job)
        session.flush()
        recorded = reports.describe(session, job, DataFolder(settings.data_dir))["scores"]
    if as_json:
        print_json(recorded)
    else:
        print_table(_SCORE_HEADINGS, map(_score_row, recorded))


def _job_log(config: Config) -> "JobLog":
    from contournode.storage.job_log import JobLog

    job_log = JobLog.existing(DataFolder(config.data_dir).database)
    if job_log is None:
        raise ContournodeError(f"There are no jobs in {config.data_dir}; give the node's config file with --config.")
    return job_log


@contextmanager
def _opened(job_id: int, config: Config) -> Iterator[tuple["Session", "Job"]]:
    from contournode.storage import actions

    with _job_log(config).write() as session:
        yield session, actions.find(session, job_id)


def _change(
    job_ids: list[int] | None,
    state: JobState | None,
    config: Config,
    as_json: bool,
    action: Action,
    ask_first: Callable[["Job"], None] | None = None,
) -> None:
    """One job's refusal stops no other, but makes the exit status 1."""
    from contournode.storage import actions, audit, reports

    if not job_ids and not state:
        raise ConfigError("No job is named; give their IDs, or a --state.")
    data, job_log, changed = DataFolder(config.data_dir), _job_log(config), []
    with job_log.read() as session:
        chosen = list(dict.fromkeys(job_ids or actions.ids_in(session, state)))
    for job_id in chosen:
        try:
            if ask_first:
                with job_log.read() as session:  # so that the node is not held up while a person thinks
                    ask_first(actions.find(session, job_id))
            with job_log.write() as session:
                job = actions.find(session, job_id)
                if state and job.state != state:
                    raise ContournodeError(f"Job {job_id} is {job.state}, so it is left alone.")
                if not job_ids and action != Action.CANCEL:
                    _check_fit_for_bulk(job)
                actions.perform(job, action, config)
                audit.record(session, audit.Who.at_the_terminal(), actions.IN_THE_AUDIT_TRAIL[action], job)
                changed.append(reports.summarise(job, data))
        except ContournodeError as error:
            print(plain(error), file=sys.stderr)
    if not as_json:
        later = "" if action == Action.CANCEL or data.running_node() else ", and will go on when the node is started"
        for each in changed:
            print(f"Job {each['id']} is {each['state']}{later}.")
        if not chosen:
            print(f"No job is {state}.")
    elif state or len(chosen) > 1:
        print_json(changed)
    elif changed:
        print_json(changed[0])
    if len(changed) < len(chosen):
        raise typer.Exit(1)


def _check_fit_for_bulk(job: "Job") -> None:
    if job.reason.cause == Cause.MIXED_PATIENTS:
        raise ContournodeError(f"Job {job.id} may be under the wrong patient; check it, and name it by its ID.")
    # A retry overrules the rule's choice among the phases, so each 4DCT would give ten more sets.
    if "%" in (job.phase or "") and job.state in (JobState.SKIPPED, JobState.CANCELLED) and not job.results:
        raise ContournodeError(f"Job {job.id} is one phase of a 4DCT; to contour it, retry it by its ID.")


def _confirm_replacing(job: "Job") -> None:
    if not job.has_approved_set:
        return
    print(
        f"An approved set of job {job.id} has come back. Send an unreviewed one beside it? [y/N] ",
        end="",
        file=sys.stderr,
        flush=True,
    )
    if sys.stdin.readline().strip().casefold() not in ("y", "yes"):
        raise ContournodeError(f"Job {job.id} was not retried, since its set is approved; add --yes to retry it.")


def _print_list(found: list[dict[str, Any]]) -> None:
    headings, width = ("ID", "RECEIVED", "PATIENT", "SERIES", "IMAGES", "STATE"), terminal_width()
    rows = []
    for job in found:
        flagged = ", ".join(dict.fromkeys(flag["structure"] or "scan" for flag in job["flags"]))
        facts = [job["patient_id"], job["series_description"], job["images"], _state(job)]
        if width is None:
            remarks = " ".join([job["reason"], *job["notes"]]).strip()
            rows.append([job["id"], short_time(job["created_at"]), *facts, flagged, remarks])
        else:
            remarks = " ".join(filter(None, (job["reason"], flagged and f"Check {flagged}.", *job["notes"])))
            rows.append([job["id"], short_time(job["created_at"][:16]), *facts, remarks])
    if width is None:
        print_table((*headings, "FLAGS", "REASON OR NOTES"), rows)
    else:
        print_fitted(headings, rows, width, cut=(2, 3))


def _state(job: dict[str, Any]) -> str:
    return f"{job['state']}{', partial' * job['partial']}"


def _score_row(score: dict[str, Any]) -> tuple[object, ...]:
    return score["roi_name"], score["score"], score["meaning"], score["reviewer"]


def _calcium(score: dict[str, Any]) -> str:
    total = "" if score["reason"] else f"Agatston score {score['agatston']:.0f}."
    return f"{total} {score['message']}".strip()


def _edit_row(edit: dict[str, Any]) -> tuple[object, ...]:
    overlaps = (figure(edit[key], 3) for key in ("dice", "surface_dice"))
    return edit["roi_name"], edit["change"], *overlaps, figure(edit["added_path_mm"], 0)


def _source(job: dict[str, Any]) -> str:
    name, host = job["source"]["ae_title"], job["source"]["host"]
    return f"{name} at {host}, calling {job['called_ae_title']}" if host else f"the watched folder {name}"


def _print_details(job: dict[str, Any]) -> None:
    facts = [
        ("Job", job["id"]),
        ("State", _state(job)),
        ("Reason", job["reason"]),
        ("Possible", ", ".join(job["actions"]).replace("_", " ")),
        *(("Note", note) for note in job["notes"]),
        *(("Flag", f"{flag['structure'] or 'The scan'}: {flag['message']}") for flag in job["flags"]),
        ("Patient", f"{job['patient_id']} {job['patient_name'] or ''}".strip()),
        ("Series", f"{job['series_description']} {job['series_uid']}".strip()),
        ("4DCT", job["phase"]),
        ("Images", f"{job['images']}{'' if job['images_kept'] else ' (deleted after the retention time)'}"),
        ("Source", _source(job)),
        ("Rule", job["rule"]),
        ("Template", job["template"]),
        ("Model", job["model_version"]),
        ("Stages", ", ".join(f"{stage} {seconds:.1f} s" for stage, seconds in job["stage_seconds"].items())),
        ("Calcium", job["calcium"] and _calcium(job["calcium"])),
        ("RTSTRUCT", job["rtstruct_uid"]),
        ("Replaces", job["replaces_uid"]),
        ("File", job["rtstruct_file"]),
    ]
    print_table((), [fact for fact in facts if fact[1]])
    tables: dict[tuple[str, ...], list[tuple[object, ...]]] = {
        ("STRUCTURE", "VOLUME (ML)"): [(name, f"{ml:11.1f}") for name, ml in job["volumes_ml"].items()],
        ("DESTINATION", "STATE", "ATTEMPTS", "DELIVERED", "PROBLEM"): [
            (each["destination"], each["state"], each["attempts"], short_time(each["delivered_at"]), each["error"])
            for each in job["deliveries"]
        ],
        ("RETURNED", "FROM", "STATE", "FINDING"): [
            (short_time(each["received_at"]), each["source"], each["state"], each["reason"]) for each in job["returned"]
        ],
        ("STRUCTURE", "CORRECTION", "DICE", "SURFACE DICE", "ADDED PATH (MM)"): list(map(_edit_row, job["edits"])),
        _SCORE_HEADINGS: list(map(_score_row, job["scores"])),
        ("TIME", "STATE", "SECONDS", "REASON"): [
            (short_time(each["at"]), each["state"], each["seconds"] and f"{each['seconds']:7.1f}", each["reason"])
            for each in job["timeline"]
        ],
    }
    for headings, rows in tables.items():
        if rows:
            print()
            print_table(headings, rows)
