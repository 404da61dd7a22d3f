"""Why a person is not let in."""

import math

from contournode.errors import ContournodeError


class LoginError(ContournodeError):
    pass


class WrongPasswordError(LoginError):
    def __init__(self) -> None:
        super().__init__("The name or the password is wrong; try again.")


class NoRoleError(LoginError):
    def __init__(self) -> None:
        super().__init__("Your account is in none of the groups that may use this node; ask IT to add it to one.")


class LockedOutError(LoginError):
    def __init__(self, seconds: float) -> None:
        self.seconds = math.ceil(seconds)
        super().__init__(f"Too many wrong passwords were given for this name; wait {math.ceil(seconds / 60)} min.")


class DirectoryError(LoginError):
    """The directory gave no answer that can be relied on, so nobody is let in on its word."""

    def __init__(self, cause: str, remedy: str) -> None:
        super().__init__(f"The hospital's directory cannot be used ({cause}); {remedy}.")
        self.cause = cause
