"""The shipped protocols, whose files are in dose/protocols. Listing them loads nothing heavy."""

from pathlib import Path

SHIPPED_PROTOCOLS = {
    "lung_conventional": "Lung, in 30 to 37 fractions of about 2 Gy, after RTOG 0617 and NCCN",
    "lung_sbrt_1": "Lung SBRT in 1 fraction, after RTOG 0915",
    "lung_sbrt_3": "Lung SBRT in 3 fractions, after AAPM TG-101, with no limit for the lungs",
    "lung_sbrt_4": "Lung SBRT in 4 fractions, after RTOG 0915",
    "lung_sbrt_5": "Lung SBRT in 5 fractions, after RTOG 0813",
    "breast_5": "Either breast, 26 Gy in 5 fractions, after FAST-Forward",
    "breast_left_15": "Left breast, 40 Gy in 15 fractions, after RTOG 1005",
    "breast_right_15": "Right breast, 40 Gy in 15 fractions, after RTOG 1005",
    "breast_left_25": "Left breast, 50 Gy in 25 fractions, after RTOG 1005",
    "breast_right_25": "Right breast, 50 Gy in 25 fractions, after RTOG 1005",
    "heart_breast": "The heart's parts in breast treatment, after DEGRO 2019",
    "heart_lung": "The heart's parts in lung treatment; aims only, from retrospective studies",
}


def shipped_protocol_file(name: str) -> Path:
    return Path(__file__).parents[1] / "dose" / "protocols" / f"{name}.csv"
