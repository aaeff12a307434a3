"""Other libraries' kernels, called as their own documents and tests call them.

Each function takes an op's inputs, converts them outside the timing, and returns the work, which
gives the op's last output. None: the library lacks the op.
"""

from collections.abc import Callable
from contextlib import nullcontext
from importlib import import_module

from torch import Tensor
from torch.nn.functional import rms_norm

from mhc_export.spec import Slot, Spec
from tools.gpu.devices import Tensors

Peer = Callable[[Spec, Tensors], Callable[[], Tensor] | None]


def _post_inputs(inputs: Tensors) -> list[Tensor]:
    return [inputs[slot] for slot in (Slot.X, Slot.RESIDUAL, Slot.POST, Slot.COMB)]


def _pre_arguments(spec: Spec, inputs: Tensors) -> list[object]:
    r = spec.recipe
    parameters = [inputs[slot] for slot in (Slot.FN, Slot.SCALE, Slot.BASE)]
    return [*parameters, r.rms_eps, r.pre_eps, r.sinkhorn_eps, r.post_mult, r.sinkhorn_iters]


def _norm_weight(inputs: Tensors) -> Tensor:
    return inputs[Slot.NORM_WEIGHT].to(inputs[Slot.RESIDUAL].dtype)


def flashinfer(spec: Spec, inputs: Tensors) -> Callable[[], Tensor] | None:
    mhc = import_module("flashinfer.mhc")
    if spec.op.has_head:
        return None
    mixed = _post_inputs(inputs)
    if not spec.op.has_pre:
        return lambda: mhc.mhc_post(*mixed)
    norm = import_module("flashinfer.norm").rmsnorm
    arguments, weight = _pre_arguments(spec, inputs), _norm_weight(inputs)
    return lambda: norm(
        mhc.mhc_pre(mhc.mhc_post(*mixed), *arguments)[2], weight, spec.recipe.norm_eps
    )


def sglang(spec: Spec, inputs: Tensors) -> Callable[[], Tensor] | None:
    mhc = import_module("sglang.kernels.ops.layernorm.mhc")
    if spec.op.has_head:
        return None
    # Outside a server there is no group of GPUs for it to ask about.
    vars(mhc).update(
        use_symmetric_memory=lambda *_, **__: nullcontext(),
        is_allocation_symmetric=lambda: False,
        is_dsa_prefill_cp_round_robin_split=lambda: False,
        get_tp_group=lambda: None,
    )
    mixed = _post_inputs(inputs)
    if not spec.op.has_pre:
        return lambda: mhc.mhc_post(*mixed)
    arguments = _pre_arguments(spec, inputs)
    norm = {"norm_weight": _norm_weight(inputs), "norm_eps": spec.recipe.norm_eps}
    return lambda: mhc.mhc_fused_post_pre(*mixed, *arguments, **norm)[3]


def liger(spec: Spec, inputs: Tensors) -> Callable[[], Tensor] | None:
    kernels = import_module("liger_kernel.transformers.functional")
    if spec.op.has_head:
        return None
    x, residual, post, comb = _post_inputs(inputs)
    mixed = residual, x, post.squeeze(-1), comb.mT.contiguous()
    if not spec.op.has_pre:
        return lambda: kernels.liger_mhc_post_res(*mixed)
    fn, weight, r = inputs[Slot.FN].T.to(x.dtype).contiguous(), _norm_weight(inputs), spec.recipe
    parameters = fn, inputs[Slot.BASE], *inputs[Slot.SCALE]

    def boundary() -> Tensor:
        streams = kernels.liger_mhc_post_res(*mixed)
        pre = kernels.liger_mhc_coeffs(streams, *parameters, tmax=r.sinkhorn_iters)[0]
        hidden = kernels.liger_mhc_pre(streams, pre).to(x.dtype)
        return rms_norm(hidden, weight.shape, weight, r.norm_eps)

    return boundary


PEERS: dict[str, Peer] = {"flashinfer": flashinfer, "sglang": sglang, "liger_kernel": liger}
