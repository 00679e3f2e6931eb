import hashlib
import http.server
import threading

import numpy as np
import pytest

from keras_pmd import datasets

PROSTATE_FILE_CONTENTS = b"Z\n1.5\n-2\n0.25\n"
POLL_INTERVAL_SECONDS = 0.01


class ProstateRequestHandler(http.server.BaseHTTPRequestHandler):
    """Responds with `server.response_body`, under the length of the complete file."""

    def do_GET(self):
        self.server.request_count += 1
        self.send_response(200)
        self.send_header("Content-Length", str(len(PROSTATE_FILE_CONTENTS)))
        self.end_headers()
        self.wfile.write(self.server.response_body)


@pytest.fixture
def server(tmp_path, monkeypatch):
    """A loopback HTTP server that replaces the URL of prostz.txt, with an empty cache."""
    with http.server.HTTPServer(("127.0.0.1", 0), ProstateRequestHandler) as http_server:
        http_server.response_body = PROSTATE_FILE_CONTENTS
        http_server.request_count = 0
        remote_file = datasets.RemoteFile(
            url=f"http://127.0.0.1:{http_server.server_port}/",
            sha256=hashlib.sha256(PROSTATE_FILE_CONTENTS).hexdigest(),
        )
        monkeypatch.setitem(datasets.REMOTE_FILES, "prostz.txt", remote_file)
        monkeypatch.setenv("KERAS_HOME", str(tmp_path))
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        threading.Thread(target=http_server.serve_forever, args=(POLL_INTERVAL_SECONDS,)).start()
        yield http_server
        http_server.shutdown()


def test_second_load_uses_cache(server):
    for _ in range(2):
        np.testing.assert_array_equal(datasets.load_prostate(), [1.5, -2, 0.25])
    assert server.request_count == 1


@pytest.mark.parametrize(
    ("response_body", "reason"),
    [(PROSTATE_FILE_CONTENTS[:6], "incomplete"), (PROSTATE_FILE_CONTENTS[::-1], "SHA256")],
    ids=["truncated", "wrong_checksum"],
)
def test_corrupt_download_is_not_cached(server, response_body, reason):
    server.response_body = response_body
    with pytest.raises(ConnectionError, match=f"{reason}.*offline.*KERAS_PMD_DATA"):
        datasets.load_prostate()
    assert not list(datasets.get_cache_directory().iterdir())
    server.response_body = PROSTATE_FILE_CONTENTS
    assert len(datasets.load_prostate()) == 3


def test_missing_file_in_data_dir_raises(tmp_path):
    with pytest.raises(FileNotFoundError, match="Save it there"):
        datasets.load_mnist(tmp_path)


def test_loads_files_from_directory_in_environment_variable(tmp_path, monkeypatch, rng):
    images = rng.integers(256, size=(3, 28, 28), dtype="uint8")
    labels = np.arange(3)
    np.savez(tmp_path / "mnist.npz", x_train=images, y_train=labels, x_test=images, y_test=labels)
    (tmp_path / "svmguide3").write_bytes(b"+1 1:0.5 3:2\r\n-1 2:1\r\n")
    monkeypatch.setenv("KERAS_PMD_DATA", str(tmp_path))

    _, (x_test, _) = datasets.load_mnist()
    np.testing.assert_allclose(x_test * 255, images, atol=1e-4)
    X, _ = datasets.load_libsvm("svmguide3")
    assert X.toarray()[0].tolist() == [0.5, 0, 2] + [0] * 19


def test_unparsable_local_file_raises(tmp_path, monkeypatch):
    (tmp_path / "frey_rawface.mat").write_text("<html>")
    monkeypatch.setenv("KERAS_PMD_DATA", str(tmp_path))
    with pytest.raises(ValueError, match="damaged"):
        datasets.load_frey_faces()
