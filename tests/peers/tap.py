"""Stands in for a virtual machine's monitor: makes two tap devices, and copies frames between them."""

import fcntl
import os
import select
import struct
import sys
from contextlib import suppress

TUNSETIFF, TAP_WITHOUT_HEADER = 0x400454CA, 0x1002

one, other = taps = [os.open("/dev/net/tun", os.O_RDWR) for _ in range(2)]
for tap, name in zip(taps, sys.argv[1:], strict=True):
    fcntl.ioctl(tap, TUNSETIFF, struct.pack("16sH22x", name.encode(), TAP_WITHOUT_HEADER))
print("ready", flush=True)
while ready := select.select(taps, [], [], 120)[0]:
    for tap in ready:
        with suppress(OSError):
            os.write(other if tap == one else one, os.read(tap, 65536))
