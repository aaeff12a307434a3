"""The failures that users can act on, each with the exit status that it gives."""


class MhcError(Exception):
    """A failure whose message names the file, the cause and the next step."""

    exit_status = 2


class MismatchError(MhcError):
    """Numbers differ."""

    exit_status = 1


class InputError(MhcError):
    """Bad input or usage."""

    exit_status = 2


class UnavailableError(MhcError):
    """A needed compiler, runtime, package or GPU is missing."""

    exit_status = 3


INTERNAL_ERROR_STATUS = 4  # for any other exception, which is a fault of ours
