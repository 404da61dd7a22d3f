"""The list of commands in `contournode --help`, grouped by who uses them."""

from typing import Any

from typer.core import TyperGroup

GROUPS = {
    "To try it": {
        "demo": "Send a CT through a node on this machine, and draw the result.",
        "contour": "Contour one CT, without a node.",
    },
    "For planners and clinicians": {
        "dose": "Give DVH metrics, or check a plan against a protocol.",
        "protocols": "List the shipped protocols, or print one.",
        "calcium": "Give a CT's coronary calcium score.",
        "jobs": "List jobs, or show, retry, resend, cancel or score one.",
    },
    "For physicists, in commissioning and QA": {
        "phantom": "Write or send a phantom that tests a planning system's import.",
        "evaluate": "Measure the accuracy on your own patients.",
        "compare": "Compare two structure sets.",
        "qa": "Record a baseline, or test the contours against it.",
        "corrections": "List the structure sets that were sent back.",
        "trend": "Show how much each structure is being edited.",
    },
    "For IT, to run the node": {
        "init": "Write a config file to start from.",
        "check": "Test the set-up, and say how to mend each failure.",
        "serve": "Run the node.",
        "status": "Show whether the node is running, and what is waiting.",
        "accounts": "Manage the status page's local accounts.",
        "audit": "Show the audit trail.",
        "backup": "Back up the node while it runs.",
        "restore": "Check a backup, and restore it.",
    },
    "For researchers, and for training models": {
        "cohort": "Contour many past patients, and tabulate their doses.",
        "dataset": "Index exported patients for training or evaluation.",
        "train": "Train a model.",
        "tune-crf": "Tune a model's CRF on validation patients.",
        "models": "List the models, or import one.",
    },
}


class GroupedCommands(TyperGroup):
    def format_commands(self, ctx: Any, formatter: Any) -> None:
        width = max(map(len, self.commands))
        for heading, commands in GROUPS.items():
            with formatter.section(heading):
                formatter.write_dl([(name.ljust(width), summary) for name, summary in commands.items()])
