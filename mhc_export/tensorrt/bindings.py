"""Imports TensorRT's Python bindings, in whichever edition fits, and collects their messages."""

from contextlib import suppress
from dataclasses import dataclass
from enum import StrEnum
from functools import cache
from importlib import import_module
from typing import Any

from mhc_export.errors import UnavailableError
from mhc_export.progress import log
from mhc_export.toolchain.gpu import OLDEST_ARCH, gpu_archs
from mhc_export.toolchain.tensorrt_headers import OLDEST_MAJOR, Version

_SHOWN_ERRORS = 4
# TensorRT's logger passes on nothing but text. These words mark the warnings that users can act on:
# the builder's about a profile, and the one from WarnOfFallback in plugins/tensorrt/plugin.cc.
_SHOWN_WARNINGS = ("not self-consistent", "tuned schedule")


class Edition(StrEnum):
    """The two products that go by TensorRT's name. Neither loads the other's engines."""

    STANDARD = "TensorRT"
    RTX = "TensorRT-RTX"  # builds with no GPU, and takes no plugins


_PACKAGES = {Edition.STANDARD: "tensorrt", Edition.RTX: "tensorrt_rtx"}
INSTALL = {
    Edition.STANDARD: "Run `pip install 'mhc-export[tensorrt]'`.",
    Edition.RTX: "Run `pip install 'mhc-export[tensorrt-rtx]'`.",
}


@dataclass(frozen=True)
class Bindings:
    """One edition's Python module, with the logger that collects its errors."""

    edition: Edition
    trt: Any  # the module
    logger: Any  # TensorRT keeps the first one that it is given, so there is one for each process

    def __str__(self) -> str:
        return f"{self.edition} {self.trt.__version__}"

    @property
    def version(self) -> Version:
        """The major and minor version."""
        return Version(*map(int, self.trt.__version__.split(".")[:2]))

    def take_errors(self) -> str:
        """Return the errors that TensorRT has logged since the last call, as indented lines."""
        errors = list(dict.fromkeys(self.logger.errors))[:_SHOWN_ERRORS]
        self.logger.errors.clear()
        return "".join(f"\n  {error}" for error in errors)


@cache
def installed(edition: Edition) -> Bindings:
    """Import an edition. Raises UnavailableError if it is missing, broken or too old."""
    problem = "is not installed"
    for name in (_PACKAGES[edition], f"{_PACKAGES[edition]}_bindings"):
        try:
            trt = import_module(name)
        except (ImportError, OSError) as error:
            if not (isinstance(error, ModuleNotFoundError) and error.name == name):
                problem = f"cannot be imported ({error})"
            continue
        bindings = Bindings(edition, trt, _logger(trt))
        if edition is Edition.RTX or bindings.version.major >= OLDEST_MAJOR:
            return bindings
        problem = f"is at {trt.__version__}, and {OLDEST_MAJOR} or later is needed"
    raise UnavailableError(f"{edition} {problem}. {INSTALL[edition]}")


def on_gpu(edition: Edition = Edition.STANDARD) -> Bindings:
    """Return an edition's bindings if there is a GPU. Without one, their runtime would crash."""
    bindings = installed(edition)
    if not gpu_archs():
        raise UnavailableError(
            f"{edition} needs an NVIDIA GPU with a working driver. None is here."
        )
    return bindings


def for_building(portable: bool, archs: tuple[int, ...]) -> Bindings:
    """Choose the edition to build for `archs` with. Only TensorRT-RTX builds for another GPU."""
    here = gpu_archs()
    elsewhere = bool(archs) and not set(archs) & set(here)
    if not portable:
        try:
            bindings = on_gpu()
        except UnavailableError as error:
            raise UnavailableError(
                f"{error} Or use `mhc-export engine --portable --arch sm_89`, which builds with "
                f"{Edition.RTX}, no GPU and no plugins."
            ) from error
        if elsewhere or max(here) < OLDEST_ARCH:
            raise UnavailableError(
                f"TensorRT builds only for this machine's GPU, sm_{max(here)}. The plugins need "
                f"sm_{OLDEST_ARCH} or later, and --arch must name it. Build on the GPU that serves."
            )
        return bindings
    if not here and not archs:
        raise UnavailableError(
            f"No NVIDIA GPU was found. {Edition.RTX} builds with none if it is told the target, "
            "as in --arch sm_89."
        )
    if not elsewhere and len(archs) <= 1:
        with suppress(UnavailableError):
            return installed(Edition.STANDARD)
    return installed(Edition.RTX)


def _logger(trt: Any) -> Any:
    class Logger(trt.ILogger):
        def __init__(self) -> None:
            trt.ILogger.__init__(self)
            self.errors: list[str] = []

        def log(self, severity: Any, message: str) -> None:
            if int(severity) <= int(trt.ILogger.Severity.ERROR):
                self.errors.append(message.strip())
            if any(words in message for words in _SHOWN_WARNINGS):
                log.warning("TensorRT: %s", message.partition(" reshaping failed")[0])
            elif int(severity) <= int(trt.ILogger.Severity.INFO):
                log.debug("TensorRT: %s", message)

    return Logger()
