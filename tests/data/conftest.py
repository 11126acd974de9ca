import functools
import http.server
import threading

import pytest


@pytest.fixture(autouse=True)
def cache(tmp_path_factory, monkeypatch):
    folder = tmp_path_factory.mktemp("cache")
    monkeypatch.setenv("TREADLE_CACHE", str(folder))
    # Should a test ask for a download by mistake, it finds an empty folder and no network.
    monkeypatch.setenv("TREADLE_DATA_MIRROR", (folder / "no-mirror").as_uri())
    return folder


@pytest.fixture
def server(tmp_path, monkeypatch):
    """Serves `server.folder` on the loopback interface, and lists each GET in `server.fetched`."""
    monkeypatch.setenv("no_proxy", "127.0.0.1")

    class Handler(http.server.SimpleHTTPRequestHandler):
        def do_GET(self):
            running.fetched.append(self.path)
            super().do_GET()

        def log_message(self, *_):
            pass

    folder = tmp_path / "served"
    folder.mkdir()
    handler = functools.partial(Handler, directory=folder)
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler) as running:
        running.folder, running.fetched = folder, []
        running.url = f"http://127.0.0.1:{running.server_port}"
        thread = threading.Thread(target=running.serve_forever, args=(0.01,))
        thread.start()
        yield running
        running.shutdown()
        thread.join()
