"""The part that every library has: the table of ops, their gate programs, and the C++ compiler."""

from dataclasses import astuple
from functools import partial

from mhc_export.codegen.functor import functor
from mhc_export.codegen.plan import Part, Plan
from mhc_export.spec import ATTRIBUTE_TYPES, MAX_ROUNDS, Op, Recipe, Sinkhorn, Slot
from mhc_export.toolchain.cxx import toolchain

# At this M and H, the digits of an extent in base M are its coefficients of 1, M, M², H and M·H.
_M = 1 << 16
_H = _M**3


def part(plan: Plan) -> Part:
    """Return the common sources, with the variables of their templates."""
    variables = {
        "tensors": {
            _tensor_name(op, slot): _tensor(op, slot)
            for op in plan.ops
            for slot in op.inputs + op.outputs
        },
        "tensor_names": lambda op, slots: [_tensor_name(op, slot) for slot in slots],
        "variant": partial(variant_of, plan),
        "functors": [functor(program) for program in plan.programs],
        "attribute_types": ATTRIBUTE_TYPES,
        "default_recipe": astuple(Recipe()),
        "max_rounds": MAX_ROUNDS,
    }
    return Part("common", ("common", "kernels", "kernels/gates"), variables, toolchain=toolchain)


def variant_of(plan: Plan, op: Op) -> tuple[object, ...]:
    """Return the fields of the op's `mhc::Variant`."""
    form = op.sinkhorn or Sinkhorn("softmax", rows_first=False)
    return (
        op.has_post,
        f"Stage::k{'Pre' if op.has_pre else 'Head' if op.has_head else 'None'}",
        f"Gate::k{op.gate.name.title()}",
        op.has_comb,
        op.equal,
        op.norm,
        f"SinkhornStart::k{form.start.title()}",
        form.rows_first,
        form.skipped_steps,
        plan.programs.index(op.program) + 1 if op.program else 0,
        op.program.rows if op.program else 0,
    )


def _tensor_name(op: Op, slot: Slot) -> str:
    """Return a C++ name for the op's tensor. Two names are equal only if `_tensor` is too."""
    if slot.is_parameter and slot is not Slot.NORM_WEIGHT:
        return f"{slot.value}_of_{op.program.digest if op.program else f'{op.groups}_groups'}"
    return "equal_residual" if slot is Slot.RESIDUAL and op.equal else slot.value


def _tensor(op: Op, slot: Slot) -> tuple[object, ...]:
    """Return the fields of the `mhc::Tensor` that describes one input or output of the op."""
    shape = op.shape(slot, _M, _H)
    field = Slot.HIDDEN if slot is Slot.LAYER_INPUT else slot
    return (
        f'"{slot.value}"',
        f"offsetof(Call, {field.value})",
        slot.is_stream,
        not slot.is_parameter,
        len(shape),
        [[extent // _M**place % _M for place in range(5)] for extent in shape],
    )
