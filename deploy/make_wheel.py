"""Packs the static binary as a Python wheel, from which pip, pipx and uvx put it on the PATH.

Its arguments are the binary, its version, its architecture, and the folder to write to.
"""

import base64
import hashlib
import os
import stat
import sys
import time
import zipfile
from pathlib import Path

PROJECT = Path(__file__).resolve().parent.parent
SUMMARY = "The only network route of AI-agent sandboxes, and the broker that holds their credentials"


def record_line(name: str, content: bytes) -> str:
    digest = base64.urlsafe_b64encode(hashlib.sha256(content).digest()).rstrip(b"=").decode()
    return f"{name},sha256={digest},{len(content)}\n"


def build(program: Path, version: str, architecture: str, folder: Path) -> None:
    # The binary needs no C library, so it fits the platforms of both.
    platforms = [f"manylinux_2_17_{architecture}", f"musllinux_1_1_{architecture}"]
    info = f"lockkeeper-{version}.dist-info"
    script = f"lockkeeper-{version}.data/scripts/lockkeeper"
    metadata = (
        f"Metadata-Version: 2.1\nName: lockkeeper\nVersion: {version}\nSummary: {SUMMARY}\nLicense: Apache-2.0\n"
        "Description-Content-Type: text/markdown\n\n"
    )
    tags = "".join(f"Tag: py3-none-{platform}\n" for platform in platforms)
    files = {
        script: program.read_bytes(),
        f"{info}/METADATA": metadata.encode() + (PROJECT / "README.md").read_bytes(),
        f"{info}/WHEEL": f"Wheel-Version: 1.0\nGenerator: lockkeeper\nRoot-Is-Purelib: false\n{tags}".encode(),
        f"{info}/LICENSE": (PROJECT / "LICENSE").read_bytes(),
    }
    record = "".join(record_line(name, content) for name, content in files.items())
    files[f"{info}/RECORD"] = f"{record}{info}/RECORD,,\n".encode()

    made_at = time.gmtime(int(os.environ["SOURCE_DATE_EPOCH"]))[:6]
    with zipfile.ZipFile(folder / f"lockkeeper-{version}-py3-none-{'.'.join(platforms)}.whl", "w") as wheel:
        for name, content in files.items():
            entry = zipfile.ZipInfo(name, made_at)
            entry.external_attr = (stat.S_IFREG | (0o755 if name == script else 0o644)) << 16
            wheel.writestr(entry, content, zipfile.ZIP_DEFLATED)


if __name__ == "__main__":
    build(Path(sys.argv[1]), sys.argv[2], sys.argv[3], Path(sys.argv[4]))
