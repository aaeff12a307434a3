"""SGLang's fused boundary and head, called as its DeepSeek V4 model calls them.

SGLang pins its own torch, so it is not imported. Two of its files are loaded by path, and what they
import from the rest of it is answered here as a server on one NVIDIA GPU would answer.
"""

import sys
from collections.abc import Callable
from contextlib import nullcontext
from functools import cache, partial
from importlib import import_module, util
from pathlib import Path
from types import ModuleType, SimpleNamespace

import torch
from torch import Tensor

from mhc_export import reference
from mhc_export.spec import Slot, Spec
from mhc_export.tuning.graph_timing import timed_op
from mhc_export.tuning.target_gpu import Tensors
from mhc_export.tuning.workers import SkipError, TaskResult
from tools.gpu.suite import Bench

# It rounds more than we do. This only shows that it was asked for the same thing.
_TOLERANCE = 0.02
_COMPARED_TOKENS = 256


def installed_folder() -> Path | None:
    """Where an installed SGLang keeps mhc.py and mhc_head.py."""
    found = util.find_spec("sglang")
    places = found.submodule_search_locations if found else None
    return Path(places[0], "kernels/ops/layernorm") if places else None


def check(bench: Bench, folder: Path | None, spec: Spec, tokens: int) -> TaskResult:
    """Compare each of its outputs with the reference. That also fills its caches of kernels."""
    cell = timed_op(bench, spec, tokens)
    # Tokens are independent, and the reference of thousands would take many times their memory.
    some = slice(None, None, tokens // _COMPARED_TOKENS | 1)
    sample = {slot: t if slot.is_parameter else t[some] for slot, t in cell.inputs.items()}
    expected = reference.run(spec.op, spec.recipe, sample)
    try:
        outputs = _prepare(bench, folder, spec, cell.inputs)()
    except (ImportError, OSError, AttributeError, TypeError) as error:
        raise SkipError(f"it cannot be run: {type(error).__name__}: {error}") from error
    for slot, output in zip(spec.op.outputs, outputs, strict=True):
        exact = expected[slot].float()
        off = float((output[some].float().reshape(exact.shape) - exact).norm() / exact.norm())
        if not off <= _TOLERANCE:
            raise SkipError(f"its {slot.value} is off by {off:.1%}")
    return TaskResult("passed")


def time(
    bench: Bench, folder: Path | None, spec: Spec, tokens: int, behind_gemm: bool
) -> TaskResult:
    """Its time, on the tensors that ours were timed on."""
    return timed_op(bench, spec, tokens).time(partial(_prepare, bench, folder, spec), behind_gemm)


def _prepare(
    bench: Bench, folder: Path | None, spec: Spec, inputs: Tensors
) -> Callable[[], tuple[Tensor, ...]]:
    """The call, with its inputs converted outside the timing."""
    if not folder:
        raise SkipError("it is not installed: see --sglang")
    r, residual = spec.recipe, inputs[Slot.RESIDUAL]
    parameters = [inputs[slot] for slot in (Slot.FN, Slot.SCALE, Slot.BASE)]
    if spec.op.has_head:
        head = _load(bench, folder / "mhc_head.py").fused_hc_head
        return lambda: (head(residual, *parameters, r.rms_eps, r.pre_eps),)
    mixed = [inputs[slot] for slot in (Slot.X, Slot.RESIDUAL, Slot.POST, Slot.COMB)]
    attributes = r.rms_eps, r.pre_eps, r.sinkhorn_eps, r.post_mult, r.sinkhorn_iters
    norm = {"norm_weight": inputs[Slot.NORM_WEIGHT].to(residual.dtype), "norm_eps": r.norm_eps}
    boundary = _load(bench, folder / "mhc.py").mhc_fused_post_pre
    return partial(boundary, *mixed, *parameters, *attributes, **norm)


@cache
def _load(bench: Bench, path: Path) -> ModuleType:
    if path.name == "mhc.py":
        import_module("tilelang")  # it would only be missed at the first launch
        # Without DeepGEMM it would silently take a slower path. Its server turns overlapping on.
        import_module("deep_gemm").set_pdl(True)
    for name, members in _surroundings(bench).items():
        parts = f"sglang.{name}".split(".")
        for end in range(1, len(parts) + 1):
            package = ".".join(parts[:end])
            module = sys.modules.setdefault(package, ModuleType(package))
            module.__path__ = []
        vars(module).update(members)
    found = util.spec_from_file_location(f"sglang_{path.stem}", path)
    assert found and found.loader
    module = sys.modules[found.name] = util.module_from_spec(found)
    found.loader.exec_module(module)
    return module


def _surroundings(bench: Bench) -> dict[str, dict[str, object]]:
    """What mhc.py of SGLang 1.0.1 imports, by module."""
    major = bench.gpu.architecture // 10
    arch = SimpleNamespace(num_sms=bench.gpu.processors, is_sm=lambda number: number == major)
    on = SimpleNamespace(get=lambda: True)
    switches = ("DEEPGEMM_HC_PRENORM", "USE_TILELANG_MHC_PRE", "USE_TILELANG_MHC_POST")

    def never(*names: str) -> dict[str, object]:
        return dict.fromkeys(names, lambda: False)

    return {
        "kernels.arch": {"current_arch": lambda: arch},
        "kernels.jit.utils": {"is_arch_support_pdl": lambda: major >= 9},
        "srt.batch_invariant_ops": never("is_batch_invariant_mode_enabled"),
        "srt.distributed.device_communicators.pynccl_allocator": {
            "use_symmetric_memory": lambda *_, **__: nullcontext()
        },
        "srt.environ": {"envs": SimpleNamespace(**{f"SGLANG_OPT_{s}": on for s in switches})},
        "srt.layers.attention.dsa.utils": never("is_dsa_prefill_cp_interleave"),
        "srt.layers.deep_gemm_wrapper.configurer": {"ENABLE_JIT_DEEPGEMM": True},
        "srt.layers.dp_attention": never("is_allocation_symmetric"),
        "srt.layers.utils.common": {"strict_contiguous": torch.Tensor.contiguous},
        "srt.runtime_context": {
            "get_parallel": lambda: SimpleNamespace(tp_group=None),
            "get_platform": lambda: SimpleNamespace(is_sail=False),
        },
        "srt.utils": never("is_gfx95_supported", "is_gfx942_supported", "is_hip"),
        "srt.utils.device": never("is_gfx1250_supported", "is_npu"),
    }
