"""An HTTPS server that stands in for every host: it plays each vendor's model, and serves small registries."""

import json
import ssl
import subprocess
import threading
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from typing import Any

from . import models

ADDRESS = "192.0.2.1"
HOSTS = ["api.anthropic.com", "api.openai.com", "files.test", "other.test"]


def make_certificates(folder: Path) -> None:
    """Writes ca.pem, and a certificate for all the hosts that it has signed."""
    names = ",".join(f"DNS:{host}" for host in HOSTS)
    common = "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -days 2"
    for options in (
        "-subj /CN=authority -keyout ca.key -out ca.pem -addext keyUsage=keyCertSign",
        "-subj /CN=server -keyout server.key -out server.pem -CA ca.pem -CAkey ca.key"
        f" -addext subjectAltName={names} -addext basicConstraints=CA:FALSE",
    ):
        subprocess.run(f"{common} {options}".split(), cwd=folder, check=True, capture_output=True)


class Server(ThreadingHTTPServer):
    def __init__(self, certificates: Path, files: Path) -> None:
        super().__init__((ADDRESS, 443), Handler)
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        context.load_cert_chain(certificates / "server.pem", certificates / "server.key")
        self.socket = context.wrap_socket(self.socket, server_side=True, do_handshake_on_connect=False)
        self.files = files
        # The host of each request, and the body of each request to a model.
        self.hosts: list[str] = []
        self.prompts: list[str] = []
        threading.Thread(target=self.serve_forever, daemon=True).start()

    def handle_error(self, *_: object) -> None:
        """Clients hang up on idle connections."""


class Handler(SimpleHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    server: Server

    def __init__(self, request: Any, address: Any, server: Server) -> None:
        super().__init__(request, address, server, directory=str(server.files))

    def log_message(self, *_: object) -> None:
        self.server.hosts.append(self.headers["Host"])

    def do_GET(self) -> None:
        if self.headers["Upgrade"]:
            # Codex then uses plain HTTP.
            self.reply(426, "text/plain", "")
        else:
            super().do_GET()

    def do_POST(self) -> None:
        text = self.rfile.read(int(self.headers["Content-Length"])).decode()
        model = models.BY_PATH.get(self.path.split("?")[0])
        if not model:
            self.reply(404, "application/json", "{}")
        elif models.KEY not in str(self.headers):
            self.reply(401, "application/json", "{}")
        else:
            self.server.prompts.append(text)
            events = model(json.loads(text))
            lines = (f"event: {event.get('type', 'message')}\ndata: {json.dumps(event)}\n\n" for event in events)
            self.reply(200, "text/event-stream", "".join(lines))

    def reply(self, status: int, kind: str, text: str) -> None:
        self.send_response(status)
        self.send_header("Content-Type", kind)
        self.send_header("Content-Length", str(len(text.encode())))
        self.end_headers()
        self.wfile.write(text.encode())
