"""Only what the user's file imports comes from its folder."""

import importlib
import importlib.util
import sys

import pytest

from mhc_export.checkpoint.user_code import import_code

LIBRARY = """
def tries(name):
    try:
        __import__(name)
    except ImportError:
        return False
    return True
"""


@pytest.fixture
def folder(tmp_path, monkeypatch):
    """A model's folder with a stray file, and an installed library that has optional imports."""
    for name in ("model/parts", "site-packages"):
        (tmp_path / name).mkdir(parents=True)
    (tmp_path / "site-packages/some_library.py").write_text(LIBRARY)
    monkeypatch.syspath_prepend(tmp_path / "site-packages")
    (tmp_path / "model/stray.py").write_text("raise AssertionError('it ran')")
    for name in ("early", "late", "by_name", "parts/inner"):
        (tmp_path / f"model/{name}.py").write_text(f"NAME = {name!r}")
    yield tmp_path / "model"
    for name in ("some_library", "late", "by_name"):
        sys.modules.pop(name, None)


@pytest.mark.parametrize("in_package", [False, True])
@pytest.mark.parametrize("first_line", ["", "sys.path.insert(0, os.path.dirname(__file__))"])
def test_a_librarys_optional_import_never_finds_a_file_beside_the_users(
    folder, first_line, in_package
):
    if in_package:
        (folder / "__init__.py").touch()
    (folder / "net.py").write_text(
        f"import importlib, os, sys\n{first_line}\n"
        "import early, parts.inner, some_library\n"
        "found = some_library.tries('stray')\n"
        "def build():\n"
        "    import late\n"
        "    named = importlib.import_module('by_name')\n"
        "    return [m.NAME for m in (early, parts.inner, late, named)]\n"
    )
    (net,) = import_code([folder / "net.py"]).named
    assert net.build() == ["early", "parts/inner", "late", "by_name"]
    assert not net.found and not net.some_library.tries("stray")
    assert importlib.util.find_spec("stray") is None
