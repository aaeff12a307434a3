"""Keeps TensorRT's timings of tactics from one build to the next."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from mhc_export.errors import InputError
from mhc_export.files import atomic_file, cache_dir
from mhc_export.progress import log
from mhc_export.tensorrt.bindings import Bindings, Edition
from mhc_export.toolchain.gpu import gpu_archs


@contextmanager
def timing_cache(bindings: Bindings, config: Any) -> Iterator[None]:
    """Give a build the timings of earlier ones, and keep its own.

    Of builds that overlap, the last one's timings are kept. TensorRT-RTX times nothing.
    """
    if bindings.edition is Edition.RTX:
        yield
        return
    name = "-".join([bindings.trt.__version__, *(f"sm_{arch}" for arch in gpu_archs())])
    path = cache_dir() / "tensorrt-timings" / f"{name}.cache"
    # Timings that are damaged, or another GPU's, are refused, and the build starts with none.
    for content in (path.read_bytes() if path.is_file() else b"", b""):
        cache = config.create_timing_cache(content)
        if cache is not None and config.set_timing_cache(cache, False):
            break
        bindings.take_errors()
    yield
    if (cache := config.get_timing_cache()) is not None:
        try:
            with atomic_file(path) as draft:
                draft.write_bytes(cache.serialize())
        except InputError as error:  # the engine, which may have taken hours, is still good
            log.warning("The timings were not kept. %s", error)
