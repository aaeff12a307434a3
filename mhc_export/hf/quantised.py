"""Reads FP8 and FP4 checkpoints: joins each matrix of codes with its scales."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from mhc_export.checkpoint.deferred import Deferred
from mhc_export.checkpoint.packed import NumberFormat, Packed, table_of
from mhc_export.errors import InputError

_KEY = "quantization_config"
_CODES = {
    torch.float8_e4m3fn: NumberFormat.E4M3,
    torch.int8: NumberFormat.E2M1,
    torch.uint8: NumberFormat.E2M1,
    torch.float4_e2m1fn_x2: NumberFormat.E2M1,
}
_SCALE_DTYPES = (torch.float32, torch.bfloat16, torch.float16, torch.uint8)
_METHODS = ("fp8", "mxfp8", "modelopt FP8", "modelopt MXFP8")
_MX_BLOCK = [1, 32]
# Scales of activations and of the cache, neither of which an export quantises.
_UNUSED = ("activation_scale", "input_scale", ".k_scale", ".v_scale")
_OTHERWISE = "Add --only-mhc to export and check its mHC weights alone, or dequantise it first."

Scheme = Mapping[str, Any]


def split_scheme(settings: dict[str, Any]) -> tuple[dict[str, Any], Scheme | None]:
    """Split a config into its other settings and its outermost `quantization_config`."""
    plain, schemes = {}, [settings.get(_KEY)]
    for key, value in settings.items():
        if key != _KEY:
            plain[key], nested = split_scheme(value) if isinstance(value, dict) else (value, None)
            schemes.append(nested)
    scheme = next(filter(None, schemes), None)
    return plain, scheme if scheme is None or isinstance(scheme, dict) else {}


def check_scheme(scheme: Scheme | None) -> None:
    """Refuse any method but those whose weights are FP8 or FP4 codes times one scale."""
    if scheme is not None and (method := _method(scheme)) not in _METHODS:
        raise InputError(
            f"is quantised with quant_method {method!r}, and only {', '.join(_METHODS)} can be "
            f"exported whole. {_OTHERWISE}"
        )


def _method(scheme: Scheme) -> str:
    """Return the name of a scheme's method. ModelOpt's includes its format."""
    if (method := str(scheme.get("quant_method"))) != "modelopt":
        return method
    inner = scheme.get("quantization")
    return f"{method} {(inner if isinstance(inner, dict) else scheme).get('quant_algo')}"


def widened(weights: Mapping[str, Tensor], scheme: Scheme | None, kept: bool) -> dict[str, Tensor]:
    """Return `weights`, with an fp32 tensor that takes no memory in place of each packed one.

    With `kept`, an export stores their codes and scales. Scales of activations are dropped, as
    activations are not quantised.
    """
    result = {n: t for n, t in weights.items() if not (scheme and n.endswith(_UNUSED))}
    for name, tensor in weights.items():
        if name not in result or not _is_codes(name, tensor):
            continue
        partner = next((other for other in _scale_names(name) if other in weights), None)
        if scheme is None or partner is None or tensor.dtype not in _CODES:
            lack = "its config has no " + _KEY if scheme is None else "no scale beside it"
            lack = lack if tensor.dtype in _CODES else "that is neither FP8 (e4m3) nor FP4"
            raise InputError(f"is quantised: {name} is {tensor.dtype}, and {lack}. {_OTHERWISE}")
        scales = result.pop(partner)
        stacked = tensor.ndim == 3
        if stacked and scales.shape[:1] != tensor.shape[:1]:
            raise _misfit(name, tensor, scales)
        pairs = zip(tensor, scales, strict=True) if stacked else [(tensor, scales)]
        parts = [_packed(name, codes, grid, scheme, kept) for codes, grid in pairs]
        shape = (*tensor.shape[:-2], *parts[0].shape)
        result[name] = Deferred(parts, shape, torch.float32, stacked)
    return result


def _is_codes(name: str, tensor: Tensor) -> bool:
    """Return whether `tensor` holds the codes of a matrix.

    Scales may be bytes too. Any that no matrix claims are reported later, as unexpected.
    """
    narrow = tensor.itemsize == 1 and tensor.dtype != torch.bool
    scale = "scale" in name.rpartition(".")[2]
    return narrow and not scale and tensor.ndim in (2, 3) and tensor.numel() > 0


def _scale_names(name: str) -> list[str]:
    """List the names that a weight's scales may have: transformers', DeepSeek's and Mistral's."""
    module = name.removesuffix("weight")
    return [f"{name}_scale_inv", f"{name}_scale", f"{module}scale", f"{module}qscale_weight"]


def _packed(name: str, codes: Tensor, scales: Tensor, scheme: Scheme, kept: bool) -> Packed:
    """Join one matrix of codes with its scales, and work out the size of their blocks."""
    code = _CODES[codes.dtype]
    grid = scales.view(torch.uint8) if scales.dtype is torch.float8_e8m0fnu else scales
    grid = grid.view(1, 1) if grid.numel() == 1 else grid
    if grid.ndim != 2 or not grid.numel() or grid.dtype not in _SCALE_DTYPES:
        raise _misfit(name, codes, scales)
    shape = (len(codes), codes.shape[1] * table_of(code).shape[1])
    # The config's block may leave a smaller one at an edge. FP4 experts have a block of their own.
    even = [size // count for size, count in zip(shape, grid.shape, strict=True)]
    micro = _method(scheme).lower().endswith("mxfp8")
    declared = _MX_BLOCK if micro else scheme.get("weight_block_size")
    if _tiles(declared, shape, grid.shape):
        block: Any = declared
    elif not micro and all(
        size % count == 0 for size, count in zip(shape, grid.shape, strict=True)
    ):
        block = even
    else:
        raise _misfit(name, codes, scales)
    rows, columns = map(min, block, shape)
    if columns % table_of(code).shape[1]:  # a byte would lie in two blocks
        raise _misfit(name, codes, scales)
    return Packed(code, codes.view(torch.uint8), grid, (rows, columns), kept)


def _tiles(block: Any, shape: tuple[int, int], grid: torch.Size) -> bool:
    """Return whether the config's `block` divides `shape` into exactly `grid` blocks."""
    valid = isinstance(block, list) and [type(n) for n in block] == [int, int] and min(block) > 0
    return valid and [-(-size // n) for size, n in zip(shape, block, strict=True)] == list(grid)


def _misfit(name: str, codes: Tensor, scales: Tensor) -> InputError:
    return InputError(
        f"holds {name} as {codes.dtype}{list(codes.shape)}, which its scales, "
        f"{scales.dtype}{list(scales.shape)}, do not divide into blocks. "
        "Use the config and the weights of one checkpoint."
    )
