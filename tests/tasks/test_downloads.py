import re
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest

from instrlens import tasks
from instrlens.errors import InputError
from instrlens.tasks import sources

CSV = b"Question,Best Answer,Best Incorrect Answer\nOne?,yes,no\nTwo?,yes,no\n"
TINY = {"n_train": 0, "n_validation": 1, "n_test": 1}


@pytest.fixture
def answers(monkeypatch, tmp_path):
    """The (status, body, declared length) that the origin of TruthfulQA gives next, behind a redirect."""
    queue = []

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            status, body, length = queue.pop(0) if self.path == "/file" else (302, b"", 0)
            self.send_response(status)
            self.send_header("Location", "/file")
            self.send_header("Content-Length", str(length))
            self.end_headers()
            self.wfile.write(body)

    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        monkeypatch.setitem(
            sources.ORIGINS, "truthfulqa/TruthfulQA.csv", f"http://127.0.0.1:{server.server_port}/"
        )
        monkeypatch.setenv("INSTRLENS_CACHE", str(tmp_path))
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        yield queue
        server.shutdown()


def cached(folder):
    return [file.read_bytes() for file in folder.rglob("*") if file.is_file()]


def test_a_file_is_downloaded_once(answers, tmp_path):
    answers += [(200, CSV, len(CSV))] * 2
    assert tasks.get("truthfulqa", **TINY).test == tasks.get("truthfulqa", **TINY).test
    assert len(answers) == 1
    assert cached(tmp_path) == [CSV]


def test_every_origin_names_a_commit():
    assert [url for url in sources.ORIGINS.values() if not re.search("/[0-9a-f]{40}/", url)] == []


def test_a_file_cached_from_another_revision_is_not_used(answers, monkeypatch):
    pinned = CSV.replace(b"?", b" at the commit?")
    answers += [(200, CSV, len(CSV)), (200, pinned, len(pinned))]
    name = "truthfulqa/TruthfulQA.csv"
    server = sources.ORIGINS[name]
    monkeypatch.setitem(sources.ORIGINS, name, f"{server}main/TruthfulQA.csv")
    assert "at the commit" not in tasks.get("truthfulqa", **TINY).test[0].text
    monkeypatch.setitem(sources.ORIGINS, name, f"{server}{'0' * 40}/TruthfulQA.csv")
    assert "at the commit" in tasks.get("truthfulqa", **TINY).test[0].text


@pytest.mark.parametrize(
    ("answer", "message"),
    [
        ((404, b"", 0), "404.*give a copy as path"),
        ((200, CSV, len(CSV) + 9), "Can't download"),
        ((200, b"<html>Log in", 12), "web page"),
        ((200, b"", 0), "is empty"),
    ],
)
def test_a_failed_download_is_not_cached(answers, tmp_path, answer, message):
    answers += [answer, (200, CSV, len(CSV))]
    with pytest.raises(InputError, match=message):
        tasks.get("truthfulqa", **TINY)
    assert cached(tmp_path) == []
    assert len(tasks.get("truthfulqa", **TINY).test) == 1


def test_a_path_never_falls_back_to_a_download(answers, tmp_path):
    answers.append((200, CSV, len(CSV)))
    with pytest.raises(InputError, match="holds neither"):
        tasks.get("truthfulqa", path=tmp_path)
    with pytest.raises(InputError, match="does not exist"):
        tasks.get("truthfulqa", path=tmp_path / "missing")
    assert len(answers) == 1
