"""The part that every library has: the table of ops, and the C++ compiler."""

from dataclasses import astuple

from mhc_export.codegen.plan import Part, Plan
from mhc_export.spec import ATTRIBUTE_TYPES, MAX_ROUNDS, Op, Recipe, Slot
from mhc_export.toolchain.cxx import toolchain

# At this M and H, the decimal digits of an extent are its coefficients of 1, M, M², H and M·H.
_M, _H = 10, 1000


def part(plan: Plan) -> Part:
    variables = {
        "tensors": {
            _tensor_name(op, slot): _tensor(op, slot)
            for op in plan.ops
            for slot in op.inputs + op.outputs
        },
        "tensor_names": lambda op, slots: [_tensor_name(op, slot) for slot in slots],
        "attribute_types": ATTRIBUTE_TYPES,
        "default_recipe": astuple(Recipe()),
        "max_rounds": MAX_ROUNDS,
    }
    return Part("common", ("common", "kernels"), variables, toolchain=toolchain)


def _tensor_name(op: Op, slot: Slot) -> str:
    """An identifier that differs wherever `_tensor` does."""
    if slot.is_parameter and slot is not Slot.NORM_WEIGHT:
        return f"{slot.value}_of_{op.groups}_groups"
    return "equal_residual" if slot is Slot.RESIDUAL and op.equal else slot.value


def _tensor(op: Op, slot: Slot) -> tuple[object, ...]:
    """The fields of `mhc::Tensor`."""
    shape = op.shape(slot, _M, _H)
    field = Slot.HIDDEN if slot is Slot.LAYER_INPUT else slot
    return (
        f'"{slot.value}"',
        f"offsetof(Call, {field.value})",
        slot.is_stream,
        not slot.is_parameter,
        len(shape),
        [list(reversed(f"{extent:05}")) for extent in shape],
    )
