"""Hub ids, against a server of our own on the loopback interface."""

import hashlib
import json
import re
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
import torch
from huggingface_hub import constants

from mhc_export.errors import InputError
from mhc_export.model_loader import load
from mhc_export.options import LoadOptions
from testkit import tiny_hf
from tests.hf.folders import saved

COMMIT = "1234" * 10


class Handler(BaseHTTPRequestHandler):
    """Serves `server.folder` as owner/model, and counts the bytes sent of each file."""

    def do_GET(self):
        if self.path.startswith(f"/api/models/owner/model/tree/{COMMIT}"):
            files = [
                {"type": "file", "path": file.name, "size": file.stat().st_size, "oid": COMMIT}
                for file in self.server.folder.iterdir()
            ]
            return self.answer(200, {}, json.dumps(files).encode())
        match = re.fullmatch(r"/owner/model/resolve/\w+/([\w.-]+)", self.path)
        if not match or not (file := self.server.folder / match[1]).is_file():
            return self.answer(404, {"X-Error-Code": "EntryNotFound" if match else "RepoNotFound"})
        data, status = file.read_bytes(), 200
        headers = {"ETag": hashlib.sha256(data).hexdigest(), "X-Repo-Commit": COMMIT}
        if span := re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers.get("range", "")):
            data, status = data[int(span[1]) : int(span[2]) + 1], 206
        if self.command == "GET":
            self.server.sent.append((file.name, len(data)))
        return self.answer(status, headers, data)

    do_HEAD = do_GET

    def answer(self, status, headers, data=b""):
        self.send_response(status)
        for name, value in (headers | {"Content-Length": len(data)}).items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(data if self.command == "GET" else b"")

    def log_message(self, *arguments):
        pass


@pytest.fixture(scope="module")
def model():
    return tiny_hf.deepseek_v4(h=64, n_routed_experts=64, depth=2)


@pytest.fixture
def hub(model, tmp_path, monkeypatch):
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.folder, server.sent = saved(model, tmp_path / "remote", max_shard_size="1MB"), []
        (server.folder / "modeling.py").write_text("")
        address = f"http://127.0.0.1:{server.server_port}"
        settings = {
            "ENDPOINT": address,
            "HUGGINGFACE_CO_URL_TEMPLATE": address + "/{repo_id}/resolve/{revision}/{filename}",
            "HF_HUB_CACHE": str(tmp_path / "cache"),
            "HF_HUB_OFFLINE": False,
            "HF_HUB_DISABLE_TELEMETRY": True,
            "HF_HUB_DISABLE_IMPLICIT_TOKEN": True,
        }
        for name, value in settings.items():
            monkeypatch.setattr(constants, name, value)
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        yield server
        server.shutdown()


def test_only_the_config_and_the_weights_are_fetched_and_then_cached(hub, model, monkeypatch):
    inputs = tiny_hf.tokens(2, 9)
    for offline in (False, True):
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", offline)
        torch.testing.assert_close(load("owner/model").run(*inputs)[0], model(*inputs).logits)
    wanted = ["config.json", *(file.name for file in hub.folder.glob("model*.safetensors*"))]
    assert sorted(name for name, _ in hub.sent) == sorted(wanted)


def test_only_mhc_fetches_single_tensors(hub, model):
    weights = load("owner/model", options=LoadOptions(only_mhc=True)).module.state_dict()
    own = model.state_dict()
    assert weights.keys() >= {name for name in own if "hc" in name}
    assert all(torch.equal(tensor, own[name]) for name, tensor in weights.items())
    sent = sum(size for name, size in hub.sent if name.endswith(".safetensors"))
    assert sent < sum(file.stat().st_size for file in hub.folder.glob("*.safetensors")) / 4


def test_an_unknown_id_is_named(hub):
    with pytest.raises(InputError, match=r"owner/other: .*Hugging Face hub: 404"):
        load("owner/other")
