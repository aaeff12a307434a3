"""Where TensorRT's headers come from. Downloads go to a server on the loopback interface."""

import threading
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer

import pytest

from mhc_export.cli.app import run
from mhc_export.errors import InputError, UnavailableError
from mhc_export.toolchain import tensorrt_headers
from mhc_export.toolchain.tensorrt_headers import Version

NAMES = {"NvInferRuntime.h", "NvInferVersion.h", "NvInferImpl.h"}


def release(folder, major, minor):
    folder.mkdir(parents=True)
    texts = {
        "NvInferRuntime.h": '#include "NvInferImpl.h"\n',
        "NvInferImpl.h": '#include "NvInferRuntime.h"\n',
        "NvInferVersion.h": f"#define NV_TENSORRT_MAJOR {major}\n"
        f"#define NV_TENSORRT_MINOR {minor}\n",
        "NvUnused.h": "",
    }
    for name, text in texts.items():
        (folder / name).write_text(f"#ifndef NV_GUARD\n{text}#endif\n")
    return folder


@pytest.fixture(autouse=True)
def bare_machine(tmp_path, monkeypatch):
    """TensorRT 11.2 from pip, no headers, and no downloads."""
    for name in ("TENSORRT_INCLUDE_DIR", "TENSORRT_ROOT", "TRT_ROOT"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("MHC_EXPORT_CACHE", str(tmp_path / "cache"))
    monkeypatch.setenv("MHC_TENSORRT_HEADERS_URL", "")
    monkeypatch.setenv("no_proxy", "*")
    monkeypatch.setattr(tensorrt_headers, "_SDK_FOLDERS", ())
    monkeypatch.setattr(tensorrt_headers, "installed_version", lambda: Version(11, 2))


@pytest.fixture
def server(tmp_path, monkeypatch):
    class Handler(SimpleHTTPRequestHandler):
        def log_message(self, *_):
            server.asked.append(self.path)

        def send_header(self, name, value):
            longer = name == "Content-Length" and server.cuts_short
            super().send_header(name, str(int(value) + 9) if longer else value)

    root = tmp_path / "served"
    with ThreadingHTTPServer(("127.0.0.1", 0), partial(Handler, directory=root)) as server:
        server.asked, server.cuts_short = [], False
        server.folder = lambda version: root / "release" / version / "include"
        monkeypatch.setenv("MHC_TENSORRT_HEADERS_URL", f"http://127.0.0.1:{server.server_port}")
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


def test_the_installed_version_is_downloaded_once(server):
    release(server.folder("11.2"), 11, 2)
    folder = tensorrt_headers.include_dir()
    assert {path.name for path in folder.iterdir()} == NAMES
    assert tensorrt_headers.version_in(folder) == (11, 2)
    assert tensorrt_headers.include_dir() == folder
    assert len(server.asked) == len(NAMES)


def test_an_earlier_minor_version_serves_if_the_repository_lags(server):
    release(server.folder("11.1"), 11, 1)
    assert tensorrt_headers.version_in(tensorrt_headers.include_dir()) == (11, 1)


def test_another_major_version_never_serves(server):
    release(server.folder("10.16"), 10, 16)
    with pytest.raises(UnavailableError, match="404"):
        tensorrt_headers.include_dir()


@pytest.mark.parametrize("fault", ["page", "cut short", "version"])
def test_a_bad_download_is_not_kept(server, fault):
    folder = release(server.folder("11.2"), 11, 0 if fault == "version" else 2)
    if fault == "page":
        (folder / "NvInferImpl.h").write_text("<html>Please sign in</html>")
    server.cuts_short = fault == "cut short"
    with pytest.raises(UnavailableError, match="could not be downloaded"):
        tensorrt_headers.include_dir()
    assert tensorrt_headers.find() is None


def test_offline_the_command_exits_3_and_says_what_to_do(server, tmp_path, capsys):
    server.shutdown()
    server.server_close()
    command = ["kernels", "-M", "4", "-H", "8", "--target", "tensorrt", "--arch", "sm_90"]
    command += ["--out", str(tmp_path / "project")]
    assert run(command) == 3
    message = capsys.readouterr().err
    assert "nvcc" in message or "--tensorrt-include" in message
    assert not (tmp_path / "project").exists()
    with pytest.raises(UnavailableError, match=r"refused.*--tensorrt-include"):
        tensorrt_headers.include_dir()
    assert run([*command, "--no-build"]) == 0
    assert (tmp_path / "project/plugins/tensorrt/plugin.cc").exists()


def test_downloads_can_be_turned_off():
    with pytest.raises(UnavailableError, match="turns downloads off"):
        tensorrt_headers.include_dir()


def test_with_no_tensorrt_there_is_no_version_to_download(monkeypatch):
    monkeypatch.setattr(tensorrt_headers, "installed_version", lambda: None)
    with pytest.raises(UnavailableError, match="pip install"):
        tensorrt_headers.include_dir()


def test_the_option_comes_before_the_variable_and_that_before_the_sdk(tmp_path, monkeypatch):
    given, named, sdk = (release(tmp_path / name / "include", 11, 0) for name in "abc")
    monkeypatch.setenv("TENSORRT_ROOT", str(sdk.parent))
    assert tensorrt_headers.include_dir() == sdk
    monkeypatch.setenv("TENSORRT_INCLUDE_DIR", str(named))
    assert tensorrt_headers.include_dir() == named
    assert tensorrt_headers.include_dir(given.parent) == given


def test_an_sdk_of_another_major_version_is_passed_over(tmp_path, monkeypatch):
    monkeypatch.setenv("TENSORRT_ROOT", str(release(tmp_path / "include", 10, 9).parent))
    assert tensorrt_headers.find() is None


def test_a_wrong_folder_is_bad_input(tmp_path):
    with pytest.raises(InputError, match="does not hold TensorRT's headers"):
        tensorrt_headers.include_dir(tmp_path)
    with pytest.raises(InputError, match=r"holds TensorRT 8\.6"):
        tensorrt_headers.include_dir(release(tmp_path / "old", 8, 6))
