"""Starts devpi, pypiserver and Verdaccio on loopback, each with a real dependency tree, until standard input closes.

The argument is the folder with the programs and the trees. The servers' files go to the working directory.
"""

import base64
import hashlib
import io
import json
import subprocess
import sys
import tarfile
import time
import urllib.error
import urllib.request
from pathlib import Path

REFERENCES = Path(sys.argv[1])
BIN = REFERENCES / "venv/bin"
VERDACCIO = """
storage: ./verdaccio
auth: {htpasswd: {file: ./htpasswd}}
packages: {"**": {access: $all, publish: $all}}
log: {type: stdout, level: error}
"""


def wait_for(port: int) -> None:
    for _ in range(600):
        try:
            urllib.request.urlopen(f"http://127.0.0.1:{port}/").close()
            return
        except urllib.error.HTTPError:
            return
        except OSError:
            time.sleep(0.1)
    raise TimeoutError(port)


def publish(folder: Path) -> None:
    manifest = json.loads((folder / "package.json").read_text())
    name, version = manifest["name"], manifest["version"]
    packed = io.BytesIO()
    with tarfile.open(fileobj=packed, mode="w:gz") as tarball:
        tarball.add(folder, "package", filter=lambda entry: None if "/node_modules" in entry.name else entry)
    data = packed.getvalue()
    file = f"{name.split('/')[-1]}-{version}.tgz"
    manifest["dist"] = {
        "tarball": f"http://127.0.0.1:4873/{name}/-/{file}",
        "shasum": hashlib.sha1(data).hexdigest(),
        "integrity": "sha512-" + base64.b64encode(hashlib.sha512(data).digest()).decode(),
    }
    attachment = {"data": base64.b64encode(data).decode(), "length": len(data)}
    body = {"name": name, "versions": {version: manifest}, "dist-tags": {"latest": version}}
    body["_attachments"] = {file: attachment}
    url = f"http://127.0.0.1:4873/{name.replace('/', '%2f')}"
    request = urllib.request.Request(url, json.dumps(body).encode(), {"content-type": "application/json"}, method="PUT")
    urllib.request.urlopen(request).close()


def devpi(*words: str | Path) -> None:
    subprocess.run([BIN / "devpi", "--clientdir", "client", *words], check=True, stdout=subprocess.DEVNULL)


Path("verdaccio.yaml").write_text(VERDACCIO)
subprocess.run([BIN / "devpi-init", "--serverdir", "devpi", "--no-root-pypi"], check=True, capture_output=True)
commands: list[list[str | Path]] = [
    [BIN / "devpi-server", "--serverdir", "devpi", "--offline-mode", "--host", "127.0.0.1", "--port", "3141"],
    [BIN / "pypi-server", "run", "--disable-fallback", "-i", "127.0.0.1", "-p", "8080", REFERENCES / "wheels"],
    [REFERENCES / "node_modules/.bin/verdaccio", "-c", "verdaccio.yaml", "-l", "127.0.0.1:4873"],
]
nowhere = subprocess.DEVNULL
servers = [subprocess.Popen(command, stdin=nowhere, stdout=nowhere, stderr=nowhere) for command in commands]
try:
    for port in (3141, 8080, 4873):
        wait_for(port)
    devpi("use", "http://127.0.0.1:3141")
    devpi("login", "root", "--password", "")
    devpi("index", "-c", "wheels", "bases=")
    devpi("upload", "--index", "root/wheels", *sorted((REFERENCES / "wheels").iterdir()))
    for path in json.loads((REFERENCES / "tree/package-lock.json").read_text())["packages"]:
        try:
            if path:
                publish(REFERENCES / "tree" / path)
        except urllib.error.HTTPError as error:
            # A tree can hold one version twice.
            if error.code != 409:
                raise
    print(4873, flush=True)
    sys.stdin.read()
finally:
    for server in servers:
        server.kill()
