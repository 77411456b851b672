"""Package managers and runtimes that must work through the proxy unchanged, and what they fetch from files.test."""

import hashlib
import io
import json
import subprocess
import tarfile
import zipfile
from pathlib import Path

URL = "https://files.test"
WORD = "fetched"

JAVA = f"""class Get {{ public static void main(String[] a) throws Exception {{
    var request = java.net.http.HttpRequest.newBuilder(java.net.URI.create("{URL}/word")).build();
    var text = java.net.http.HttpResponse.BodyHandlers.ofString();
    System.out.print(java.net.http.HttpClient.newHttpClient().send(request, text).body());
}} }}"""

# Each prints WORD.
SCRIPTS = {
    "curl": f"curl -sSf {URL}/word",
    "git": f"git clone -q {URL}/repository.git clone; cat clone/word",
    "cargo": f"""cargo init -q --vcs none --name app; export CARGO_REGISTRIES_OURS_INDEX=sparse+{URL}/index/
        cargo add -q --registry ours word; cargo fetch -q; cat ~/.cargo/registry/src/*/word-1.0.0/word""",
    "npm": f"npm install --silent --no-audit --registry {URL}/npm word; cat node_modules/word/word",
    "pip": f"python3 -m pip install -q --index-url {URL}/simple --target site word; cat site/word",
    "node": f"""node -e 'fetch("{URL}/word").then(it => it.text()).then(console.log)'""",
    "java": f"""echo '{JAVA}' >Get.java
        keytool -importcert -noprompt -file "$SSL_CERT_FILE" -keystore trusted -storepass public 2>/dev/null
        java -Djavax.net.ssl.trustStore=trusted -Djavax.net.ssl.trustStorePassword=public Get.java""",
}


def tarball(files: dict[str, str]) -> bytes:
    buffer = io.BytesIO()
    with tarfile.open(fileobj=buffer, mode="w:gz") as archive:
        for name, text in files.items():
            entry = tarfile.TarInfo(name)
            entry.size = len(text)
            archive.addfile(entry, io.BytesIO(text.encode()))
    return buffer.getvalue()


def wheel() -> bytes:
    buffer, info = io.BytesIO(), "word-1.0.dist-info"
    with zipfile.ZipFile(buffer, "w") as archive:
        archive.writestr("word", WORD)
        archive.writestr(f"{info}/METADATA", "Metadata-Version: 2.1\nName: word\nVersion: 1.0\n")
        archive.writestr(f"{info}/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n")
        archive.writestr(f"{info}/RECORD", "")
    return buffer.getvalue()


def publish(folder: Path, environment: dict[str, str]) -> None:
    """Fills the server's folder with one package for each registry."""
    manifest = '[package]\nname = "word"\nversion = "1.0.0"\n'
    crate = tarball({"word-1.0.0/Cargo.toml": manifest, "word-1.0.0/src/lib.rs": "", "word-1.0.0/word": WORD})
    indexed = {"name": "word", "vers": "1.0.0", "deps": [], "features": {}, "cksum": hashlib.sha256(crate).hexdigest()}
    package = {"name": "word", "version": "1.0.0"}
    versions = {"1.0.0": {**package, "dist": {"tarball": f"{URL}/word.tgz"}}}
    files = {
        "word": WORD.encode(),
        "index/config.json": json.dumps({"dl": f"{URL}/crates"}).encode(),
        "index/wo/rd/word": json.dumps(indexed).encode(),
        "crates/word/1.0.0/download": crate,
        "npm/word": json.dumps({"name": "word", "dist-tags": {"latest": "1.0.0"}, "versions": versions}).encode(),
        "word.tgz": tarball({"package/package.json": json.dumps(package), "package/word": WORD}),
        "simple/word/word-1.0-py3-none-any.whl": wheel(),
    }
    for name, data in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(data)
    script = "git init -q; git add word; git commit -qm word; git update-server-info; mv .git repository.git"
    subprocess.run(["sh", "-ec", script], cwd=folder, env=environment, check=True)
