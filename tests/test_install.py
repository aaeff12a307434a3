"""The manual's own commands, on a wheel that is installed outside the checkout."""

import os
import re
import shutil
import subprocess
import sys
import sysconfig
import venv
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent


def _blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", (ROOT / page).read_text(), re.M | re.S)


@pytest.fixture(scope="module")
def shell(tmp_path_factory):
    home = tmp_path_factory.mktemp("user")
    build = [sys.executable, "-m", "build", "--no-isolation", "--outdir", home, ROOT]
    subprocess.run(build, check=True, capture_output=True)  # the wheel comes from the sdist
    venv.create(home / "venv")
    python = home / "venv/bin/python"
    pip = [sys.executable, "-m", "pip", "--python", python, "install", "--no-deps", "--quiet"]
    subprocess.run([*pip, *home.glob("*.whl")], check=True)
    # The dependencies are borrowed. A plain path does not bring the editable install along.
    (packages,) = home.glob("venv/lib/python*/site-packages")
    (packages / "borrowed.pth").write_text(sysconfig.get_path("purelib"))
    shutil.copytree(ROOT / "examples", home / "examples")
    path = f"{python.parent}{os.pathsep}{os.environ['PATH']}"

    def run(*command):
        environment = os.environ | {"PATH": path, "PYTHONPATH": "examples"}
        result = subprocess.run(command, cwd=home, env=environment, capture_output=True, text=True)
        assert result.returncode == 0, result.stderr
        return result.stdout

    assert str(packages) in run("python", "-c", "import mhc_export.files as f; print(f.PLUGINS)")
    return run


def test_the_readme(shell):
    install, commands = _blocks("README.md", "sh")
    assert install.startswith("pip install")
    printed = shell("bash", "-ec", commands)
    assert "Passed." in printed and "skipped" not in printed and "× our time" in printed
    (program,) = _blocks("README.md", "python")
    assert shell("python", "-c", program + "print(logits.shape)") == "(1, 3, 50)\n"


def test_the_api_page(shell):
    program = "\n".join(_blocks("docs/api.md", "python"))
    assert shell("python", "-c", program + "print(*hidden.shape)") == "2 7 32\n"


def test_help_imports_nothing_heavy(shell):
    program = "import sys; from mhc_export.cli.app import run; run(['--help']); print(*sys.modules)"
    words = set(shell("python", "-c", program).split())
    assert "diagnose" in words and not words & {"torch", "onnx", "onnxruntime", "numpy"}


def test_links_in_the_manual_lead_somewhere():
    for page in [ROOT / "README.md", *ROOT.glob("docs/*.md")]:
        for target in re.findall(r"\]\((?!https?:|#)([^)#]+)", page.read_text()):
            assert (page.parent / target).exists(), (page.name, target)
