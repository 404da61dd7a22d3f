"""Who may use the status page: local accounts, the hospital's directory, and sessions."""

from pathlib import Path

from contournode.config import Config


def password_file(config: Config) -> Path:
    """Of the shared password."""
    return (config.web and config.web.password_file) or config.data_dir / "web-password.txt"
