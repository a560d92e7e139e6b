"""The error that users can fix themselves."""


class InputError(ValueError):
    """A file, folder or setting is wrong. The command line prints it and exits with status 2."""
