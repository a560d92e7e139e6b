"""The error that users can fix themselves."""


class InputError(ValueError):
    """A file, folder or setting is wrong. The command line prints it and exits with status 2."""


class MissingError(InputError):
    """The data lacks files that it refers to, which may be found elsewhere."""


def first_line(error: Exception) -> str:
    """The start of another library's message, which may run to pages."""
    return (str(error).strip().splitlines() or [type(error).__name__])[0][:200]
