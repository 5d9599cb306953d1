"Downloads, from a server on loopback."

import hashlib
import os
import re
import subprocess
import threading
import zipfile
from functools import partial
from http.server import BaseHTTPRequestHandler, HTTPServer, SimpleHTTPRequestHandler

import pytest
from support import COMMAND

from attn_translate import UserError
from attn_translate.data.datasets import ARCHIVES, open_dataset


@pytest.fixture
def archive(dataset, tmp_path, monkeypatch):
    with zipfile.ZipFile(path := tmp_path / "maps.zip", "w") as file:
        for image in dataset.rglob("*.png"):
            file.write(image, f"maps/{image.relative_to(dataset)}")
        file.writestr("../../escaped.txt", "outside")
    server = HTTPServer(("127.0.0.1", 0), partial(SimpleHTTPRequestHandler, directory=tmp_path))
    threading.Thread(target=server.serve_forever, daemon=True).start()
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    monkeypatch.setattr("attn_translate.data.datasets.SERVER", f"http://127.0.0.1:{server.server_port}")
    monkeypatch.setitem(ARCHIVES, "maps", hashlib.sha256(path.read_bytes()).hexdigest())
    yield path
    server.shutdown()
    server.server_close()


def test_a_name_is_downloaded_once_and_stays_in_its_folder(archive, dataset, tmp_path):
    found = open_dataset("maps", str(tmp_path / "data"))
    assert found.fingerprint() == open_dataset(str(dataset)).fingerprint()
    assert not list(tmp_path.rglob("escaped.txt"))
    archive.unlink()
    assert open_dataset("maps", str(tmp_path / "data")).counts == found.counts


@pytest.mark.parametrize(
    ("damage", "cause"), [(lambda path: path.write_bytes(b"other"), "published hash"), (os.remove, "Can't download")]
)
def test_a_failed_download_leaves_nothing(archive, tmp_path, damage, cause):
    damage(archive)
    with pytest.raises(UserError, match=cause):
        open_dataset("maps", str(tmp_path / "data"))
    assert set(os.listdir(tmp_path / "data")) <= {".download.lock"}


def test_a_proxy_that_refuses(tmp_path):
    class Refusing(BaseHTTPRequestHandler):
        def do_CONNECT(self):
            self.send_error(403)

    proxy = HTTPServer(("127.0.0.1", 0), Refusing)
    threading.Thread(target=proxy.serve_forever, daemon=True).start()
    environment = {
        name: value for name, value in os.environ.items() if "proxy" not in name.lower() and not name.startswith("HF_")
    }
    environment |= {"https_proxy": f"http://127.0.0.1:{proxy.server_port}", "HF_HOME": str(tmp_path / "hub")}
    environment |= {"HF_ENDPOINT": "https://127.0.0.1:9"}
    command = [*COMMAND, "train", "--preset=small", f"--run-dir={tmp_path / 'run'}"]
    ended = subprocess.run(command, env=environment, capture_output=True, text=True)
    proxy.shutdown()
    proxy.server_close()
    assert ended.returncode == 1 and "Traceback" not in ended.stderr
    assert re.search(r"Can't download timm/resnet18.*any proxy, .* or set discriminator=patch", ended.stderr)
