import torch
from hypothesis import given
from hypothesis import strategies as st

from testkit import spellings as sp
from testkit.capturing import captured_exactly


@given(
    size=sp.sizes,
    blocks=st.lists(sp.spellings | sp.formulas, min_size=2, max_size=2),
    head=sp.spellings | sp.formulas,
    tokens=st.sampled_from([(2, 5), (3,), (4, 4), (1, 1), (3, 7)]),
    dynamic=st.booleans(),
)
def test_every_spelling_and_formula_is_captured_whole(size, blocks, head, tokens, dynamic):
    model = sp.build(*size, blocks, head)
    dynamic = len(tokens) * (dynamic and tokens != (1, 1))
    captured = captured_exactly(model, torch.randn(*tokens, *size), dynamic=dynamic)

    assert not captured.near_misses
    kinds = [site.spec.op.kind for site in captured.sites]
    fusable = (blocks[0].sinkhorn is None) == (blocks[1].sinkhorn is None)
    assert kinds == ["Pre", *(["PostPre"] if fusable else ["Post", "Pre"]), "PostHead"]
    left = {str(n.target) for n in captured.program.graph.nodes if n.op == "call_function"}
    aten = {name.split(".")[1] for name in left if name.startswith("aten.")}
    assert aten <= {"linear", "sin", "reshape", "squeeze", "to", "sym_size", "add"}
