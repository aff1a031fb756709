"""Stands in for the part of Kubernetes' API server that keeps one Lease."""

import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


class LeaseServer(ThreadingHTTPServer):
    """Like the real server, it refuses a write that is based on an old version."""

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.lease, self.created_at, self.forbidden = None, "2026-01-02T00:00:00Z", False
        self.lock = threading.Lock()  # A test that holds this has frozen the server.
        self.reads = self._versions = 0
        threading.Thread(target=self.serve_forever, args=[0.05], daemon=True).start()

    def write_kubeconfig(self, path):
        config = {
            "current-context": "test",
            "contexts": [{"name": "test", "context": {"cluster": "test"}}],
            "clusters": [
                {"name": "test", "cluster": {"server": f"http://127.0.0.1:{self.server_port}"}}
            ],
            "users": [],
        }
        path.write_text(json.dumps(config))
        return path

    def answer(self, method, lease):
        if self.forbidden:
            return 403
        if method == "GET":
            self.reads += 1
            return 200 if self.lease else 404
        current = self.lease and self.lease["metadata"]["resourceVersion"]
        if lease["metadata"].get("resourceVersion") != current:
            return 409
        self._versions += 1
        lease["metadata"] |= {
            "resourceVersion": str(self._versions),
            "creationTimestamp": self.created_at,
        }
        self.lease = lease
        return 200

    def handle_error(self, *_):
        """A leader that has given up on a request closes its connection."""

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        with self.server.lock:
            status = self.server.answer(self.command, body and json.loads(body))
            answer = json.dumps(self.server.lease if status == 200 else {}).encode()
        self.send_response(status)
        self.send_header("Content-Type", "application/json")
        self.end_headers()
        self.wfile.write(answer)

    do_PUT = do_POST = do_GET

    def log_message(self, *_):
        pass
