"""Checks what is on standard input with code that is not Lockkeeper's: `trail`, or `webhook SECRET`."""

import base64
import hashlib
import json
import sys

from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PublicKey
from standardwebhooks import Webhook


def trail() -> None:
    chain, count = "", 0
    for line in sys.stdin.read().splitlines():
        fields = json.loads(line)
        if "signed" not in fields:
            chain = hashlib.sha256((chain + line.rpartition(',"hash":"')[0]).encode()).hexdigest()
            count += 1
            assert (fields["seq"], fields["hash"]) == (count, chain[:16])
            continue
        chain = chain or hashlib.sha256(f"lockkeeper trail {fields['org']}".encode()).hexdigest()
        key = Ed25519PublicKey.from_public_bytes(base64.b64decode(fields["key"].removeprefix("ed25519:")))
        key.verify(base64.b64decode(fields["signature"]), (line.rpartition(',"signature":"')[0] + "}").encode())
        assert (fields["seq"], fields["hash"]) == (count, chain)
    print(count)


def webhook(secret: str) -> None:
    delivery = json.load(sys.stdin)
    print(Webhook(secret).verify(delivery["body"], delivery["headers"])["type"])


trail() if sys.argv[1] == "trail" else webhook(sys.argv[2])
