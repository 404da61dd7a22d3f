"""What an entry of the audit trail is about. The command line names these without importing the database."""

from enum import StrEnum


class AuditKind(StrEnum):
    JOB = "job"  # it was opened, downloaded or changed
    SIGN_IN = "sign-in"  # and the end of a session
    REFUSAL = "refusal"  # of a sign-in, or of something that the role does not allow
    ACCOUNT = "account"
