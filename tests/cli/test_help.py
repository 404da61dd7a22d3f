from typer.main import get_command

from contournode.cli.main import app
from contournode.cli.overview import GROUPS
from tests.cli.running import run


def test_the_help_lists_each_command_once_under_those_who_use_it(capsys):
    lines = run(capsys, "--help").out.partition("To try it:")[2].splitlines()
    listed = [line.split()[0] for line in lines if line.startswith("  ") and line[2] != " "]
    assert sorted(listed) == sorted(get_command(app).commands), "add the command to cli/overview.py"
    assert len([line for line in lines if line.endswith(":")]) == len(GROUPS) - 1
