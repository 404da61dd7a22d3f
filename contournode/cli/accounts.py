"""`contournode accounts` and `contournode audit`: who may open the status page, and who has done what."""

import getpass
import sys
from functools import partial
from pathlib import Path
from typing import Annotated

import typer

from contournode.cli.listing import read_list
from contournode.cli.options import ConfigOption, JsonOption, pass_down
from contournode.cli.printing import plain, print_json, print_table, short_time
from contournode.config import load_config
from contournode.errors import ConfigError, ContournodeError

app = typer.Typer()

Name = Annotated[str, typer.Argument(metavar="NAME", help="As the person types it to sign in.")]
PasswordFile = Annotated[
    Path | None,
    typer.Option(metavar="FILE", help="Holds the password. Without it, one is asked for or read from standard input."),
]


@app.callback(invoke_without_command=True)
def accounts(context: typer.Context, config: ConfigOption = None, as_json: JsonOption = False) -> None:
    """List the status page's named accounts, or add, change or remove one."""
    if context.invoked_subcommand:
        pass_down(context, config=config)
        return
    from contournode.service.logins import Accounts

    names = sorted(Accounts(load_config(config)).hashes())
    if as_json:
        print_json(names)
    else:
        print("\n".join(map(plain, names)) or "There are no accounts; `contournode accounts add NAME` makes one.")


@app.command()
def add(name: Name, password_file: PasswordFile = None, config: ConfigOption = None) -> None:
    """Make an account. A running node takes it at once."""
    from contournode.service.logins import Accounts

    known = Accounts(load_config(config))
    if taken := known.named(name):
        raise ContournodeError(f"The account {taken} exists; `contournode accounts password` changes its password.")
    known.set_password(name, _password(password_file))
    print(plain(f"Made the account {name}."))


@app.command()
def password(name: Name, password_file: PasswordFile = None, config: ConfigOption = None) -> None:
    """Change an account's password."""
    from contournode.service.logins import Accounts

    known = Accounts(load_config(config))
    name = known.named(name) or _refuse_unknown(name)
    known.set_password(name, _password(password_file))
    print(plain(f"Changed the password of {name}."))


@app.command()
def remove(name: Name, config: ConfigOption = None) -> None:
    """Remove an account. Its scores and its entries in the audit trail stay."""
    from contournode.service.logins import Accounts

    known = Accounts(load_config(config))
    known.remove(known.named(name) or _refuse_unknown(name))
    print(plain(f"Removed the account {name}."))


def _refuse_unknown(name: str) -> str:
    raise ContournodeError(f"There is no account {name}; `contournode accounts` lists them.")


def _password(file: Path | None) -> str:
    from contournode.service.logins import read_password

    if file or not sys.stdin.isatty():
        return read_password(file) if file else sys.stdin.readline().strip()
    typed = getpass.getpass("Password: ")
    if typed != getpass.getpass("Again: "):
        raise ConfigError("The two passwords differ; try again.")
    return typed


def audit(
    job: Annotated[int | None, typer.Option(metavar="ID", min=1, max=10**15, help="Only this job's entries.")] = None,
    limit: Annotated[int, typer.Option(min=0, max=10**9, help="The latest so many; 0 for all.")] = 100,
    config: ConfigOption = None,
    as_json: JsonOption = False,
) -> None:
    """Show who opened or changed which job."""
    from contournode.storage import audit

    entries = read_list(
        load_config(config), partial(audit.list_entries, wanted=audit.AuditFilter(job), limit=limit or None)
    )
    if as_json:
        print_json(entries)
    else:
        rows = ((short_time(each["at"]), each["job"], each["action"], each["who"], each["from"]) for each in entries)
        print_table(("TIME", "JOB", "WAS", "BY", "FROM"), rows)
