"""Runs a command beside a web server that answers `GET /N` with N MiB. Start it in a new network namespace."""

import os
import random
import ssl
import subprocess
import sys
import tempfile
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

# It is reserved for documentation. The proxy would refuse the loopback's own.
ADDRESS = "192.0.2.1"
BLOCK = random.Random(0).randbytes(1 << 20)


class Download(BaseHTTPRequestHandler):
    def do_GET(self) -> None:
        blocks = int(self.path.lstrip("/"))
        self.send_response(200)
        self.send_header("Content-Length", str(blocks * len(BLOCK)))
        self.end_headers()
        for _ in range(blocks):
            self.wfile.write(BLOCK)


def self_signed() -> ssl.SSLContext:
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    with tempfile.NamedTemporaryFile() as pem:
        make = ["openssl", "req", "-x509", "-newkey", "ed25519", "-nodes", "-subj", "/CN=bench", "-keyout", "-"]
        subprocess.run(make, stdout=pem, check=True)
        context.load_cert_chain(pem.name)
    return context


def main() -> int:
    subprocess.run(["sh", "-ec", f"ip link set lo up; ip address add {ADDRESS}/32 dev lo"], check=True)
    plain, secure = (HTTPServer((ADDRESS, port), Download) for port in (80, 443))
    secure.socket = self_signed().wrap_socket(secure.socket, server_side=True)
    for server in (plain, secure):
        threading.Thread(target=server.serve_forever, daemon=True).start()
    direct = {name: value for name, value in os.environ.items() if not name.lower().endswith("_proxy")}
    return subprocess.run(sys.argv[1:], env=direct, close_fds=False, check=False).returncode


if __name__ == "__main__":
    sys.exit(main())
