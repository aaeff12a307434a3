"""The failures that users can act on, each with the exit status that it gives."""

from collections.abc import Iterator
from contextlib import contextmanager


class MhcError(Exception):
    """A failure whose message names the file, the cause and the next step."""

    exit_status = 2


class MismatchError(MhcError):
    """A file's results differ from its model's."""

    exit_status = 1


class InputError(MhcError):
    """A file, a model or an option is not valid."""

    exit_status = 2


class UnavailableError(MhcError):
    """A needed compiler, runtime, package or GPU is missing."""

    exit_status = 3


INTERNAL_ERROR_STATUS = 4  # for any other exception, which is a fault of ours


@contextmanager
def needing_transformers(subject: object) -> Iterator[None]:
    """If the block fails for want of that optional package, say how to install it."""
    try:
        yield
    except ModuleNotFoundError as error:
        if error.name != "transformers":
            raise
        raise UnavailableError(
            f"{subject}: needs transformers. Run: pip install 'mhc-export[transformers]'"
        ) from error
