"""A local mock of the Hugging Face hub's file downloads."""

import os
import threading
from contextlib import contextmanager
from http.server import HTTPServer, SimpleHTTPRequestHandler
from pathlib import Path


@contextmanager
def serve_dac_revisions(directory_by_commit, cache_directory):
    """Serve descript/dac_16khz, whose main branch is the last commit. Yield the client's variables.

    A value of None marks a variable that the client must not inherit.
    """
    commit_by_revision = {commit: commit for commit in directory_by_commit}
    commit_by_revision["main"] = list(directory_by_commit)[-1]

    class Handler(SimpleHTTPRequestHandler):
        def translate_path(self, path):
            revision, _, name = path.removeprefix("/descript/dac_16khz/resolve/").partition("/")
            self.commit = commit_by_revision.get(revision)
            return str(directory_by_commit[self.commit] / name) if self.commit else ""

        def end_headers(self):
            if self.commit:
                self.send_header("X-Repo-Commit", self.commit)
                self.send_header("ETag", f'"{self.commit}{Path(self.path).stem}"')
            super().end_headers()

    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        try:
            yield {name: None for name in os.environ if name.startswith("HF_")} | {
                "HF_ENDPOINT": f"http://127.0.0.1:{server.server_port}",
                "HF_HOME": str(cache_directory),
            }
        finally:
            server.shutdown()
