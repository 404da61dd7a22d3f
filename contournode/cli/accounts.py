"""`contournode accounts` and `contournode audit`: who may open the status page, and who has done what."""

import getpass
import sys
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from datetime import datetime
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from contournode.cli.listing import read_list
from contournode.cli.options import ConfigOption, JsonOption, pass_down
from contournode.cli.printing import plain, print_json, print_table, short_time
from contournode.config import Config, load_config
from contournode.errors import ConfigError, ContournodeError
from contournode.service.logins.identity import Role
from contournode.storage.data_folder import DataFolder
from contournode.storage.states import AuditKind

if TYPE_CHECKING:
    from contournode.service.logins.accounts import Account, Accounts

app = typer.Typer()

_ROLES = "`view` only looks, `review` also scores, and `operate` also acts on jobs and reads the audit trail."
Name = Annotated[str, typer.Argument(metavar="NAME", help="As the person types it to sign in.")]
PasswordFile = Annotated[
    Path | None,
    typer.Option(metavar="FILE", help="Holds the password. Without it, one is asked for or read from standard input."),
]


@app.callback(invoke_without_command=True)
def accounts(
    context: typer.Context,
    role: Annotated[Role | None, typer.Option(help="List only the accounts with this role.")] = None,
    config: ConfigOption = None,
    as_json: JsonOption = False,
) -> None:
    """List the status page's local accounts, or add, change or remove one."""
    if context.invoked_subcommand:
        pass_down(context, config=config, role=role)
        return
    _, known = _load(config)
    listed = sorted((each.name, each.role) for each in known.all() if role in (None, each.role))
    if as_json:
        print_json([name for name, _ in listed])
    elif listed:
        print_table(("NAME", "ROLE"), listed)
    else:
        print("There are no such accounts; `contournode accounts add NAME` makes one.")


@app.command()
def add(
    name: Name,
    role: Annotated[Role, typer.Option(help=_ROLES)] = Role.OPERATE,
    password_file: PasswordFile = None,
    config: ConfigOption = None,
) -> None:
    """Make an account. A running node takes it at once, and the first one turns the shared password off."""
    settings, known = _load(config)
    if taken := known.named(name):
        raise ContournodeError(f"{taken.name} has an account; `contournode accounts password` changes its password.")
    account, is_first = known.new(name, _password(password_file), role), known.takes_shared_password
    with _audited(settings, f"made the account {name}, with the role {role}"):
        known.save(account)
    if is_first:
        print("The shared password no longer works, so give each person and each script an account.")


@app.command()
def password(name: Name, password_file: PasswordFile = None, config: ConfigOption = None) -> None:
    """Change an account's password. That signs it out everywhere, and ends a lockout."""
    settings, known = _load(config)
    account = _find(known, name)
    account = known.new(account.name, _password(password_file), account.role)
    with _audited(settings, f"changed the password of {account.name}"):
        known.save(account)


@app.command()
def role(
    name: Name, role: Annotated[Role, typer.Argument(metavar="ROLE", help=_ROLES)], config: ConfigOption = None
) -> None:
    """Change what an account may do, from its next request."""
    settings, known = _load(config)
    account = _find(known, name)
    with _audited(settings, f"changed the role of {account.name} from {account.role} to {role}"):
        known.save(account.model_copy(update={"role": role}))


@app.command()
def remove(name: Name, config: ConfigOption = None) -> None:
    """Remove an account, and sign it out. Its scores and its entries in the audit trail stay."""
    settings, known = _load(config)
    account = _find(known, name)
    with _audited(settings, f"removed the account {account.name}"):
        known.remove(account)


def _load(file: Path | None) -> tuple[Config, "Accounts"]:
    from contournode.service.logins.accounts import Accounts

    config = load_config(file)
    return config, Accounts(config)


def _find(known: "Accounts", name: str) -> "Account":
    if account := known.named(name):
        return account
    raise ContournodeError(f"There is no account {name}; `contournode accounts` lists them.")


@contextmanager
def _audited(config: Config, action: str) -> Iterator[None]:
    """The job log's lock also keeps two commands from undoing each other's change."""
    from contournode.storage import audit
    from contournode.storage.job_log import JobLog, JobLogError

    data, job_log = DataFolder(config.data_dir), None
    with ExitStack() as stack:
        with suppress(JobLogError):  # it is of an older version, or else the upgrade says what is wrong
            job_log = JobLog.existing(data.database)
        if job_log is None:
            stack.enter_context(data.claimed())
            job_log = JobLog.upgraded(data.database)
        with closing(job_log), job_log.write() as session:
            yield
            session.add(audit.entry(audit.Who.at_the_terminal(), AuditKind.ACCOUNT, action))
    print(plain(f"{action[0].upper()}{action[1:]}."))


def _password(file: Path | None) -> str:
    from contournode.service.logins.accounts import read_password

    if file or not sys.stdin.isatty():
        return read_password(file) if file else sys.stdin.readline().strip()
    typed = getpass.getpass("Password: ")
    if typed != getpass.getpass("Again: "):
        raise ConfigError("The two passwords differ; try again.")
    return typed


_Day = partial(typer.Option, formats=["%Y-%m-%d"], metavar="YYYY-MM-DD")


def audit(
    job: Annotated[int | None, typer.Option(metavar="ID", min=1, max=10**15, help="Only this job's entries.")] = None,
    who: Annotated[str, typer.Option(metavar="NAME", help="Only those of people with this in their name.")] = "",
    kind: Annotated[AuditKind | None, typer.Option(help="Only those of this kind.")] = None,
    since: Annotated[datetime | None, _Day(help="The first day.")] = None,
    until: Annotated[datetime | None, _Day(help="The last day.")] = None,
    limit: Annotated[int, typer.Option(min=0, max=10**9, help="The latest so many; 0 for all.")] = 100,
    config: ConfigOption = None,
    as_json: JsonOption = False,
) -> None:
    """Show who signed in or was refused, who changed an account, and who opened or changed which job."""
    from contournode.storage.audit import AuditFilter, list_entries

    wanted = AuditFilter(job, who, kind, since and since.date(), until and until.date())
    entries = read_list(load_config(config), partial(list_entries, wanted=wanted, limit=limit or None))
    if as_json:
        print_json(entries)
    else:
        rows = ((short_time(each["at"]), each["who"], each["from"], each["job"], each["action"]) for each in entries)
        print_table(("TIME", "WHO", "FROM", "JOB", "WHAT"), rows)
