"""A patch of another library fails loudly when its target has changed."""

import textwrap

import pytest

from mhc_export.errors import UnavailableError
from mhc_export.patching import replaced


def test_a_substitute_with_the_same_parameters_holds_inside_the_block():
    with replaced(textwrap, "dedent", lambda text: "ours"):
        assert textwrap.dedent(" a") == "ours"
    assert textwrap.dedent(" a") == "a"


@pytest.mark.parametrize(
    "substitute", [lambda text, prefix: "", lambda text, prefix, **swallowed: ""]
)
def test_an_argument_that_the_substitute_does_not_name_is_refused(substitute):
    with pytest.raises(UnavailableError, match=r"textwrap.indent takes \(text, prefix, predicate"):
        replaced(textwrap, "indent", substitute)


def test_a_missing_target_is_refused():
    with pytest.raises(UnavailableError, match=r"textwrap\.gone is missing"):
        replaced(textwrap, "gone", lambda: None)
