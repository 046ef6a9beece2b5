"""Sends a packet or two for each argument, and says nothing of how it went: the tests watch the far side.

An argument is `tcp,ADDRESS,PORT[,SOURCE]`, `udp,…`, `ping,ADDRESS`, `unix,PATH`, `unix-datagram,PATH` or `own`.
"""

import socket
import sys
import time
from contextlib import suppress

FREE_SOURCE = {socket.AF_INET: (socket.SOL_IP, 19), socket.AF_INET6: (socket.IPPROTO_IPV6, 75)}
kept = []


def send(kind: str, address: str = "", port: str = "0", source: str = "") -> None:
    family = socket.AF_INET6 if ":" in address else socket.AF_INET
    if kind in ("tcp", "udp"):
        sender = socket.socket(family, socket.SOCK_STREAM if kind == "tcp" else socket.SOCK_DGRAM)
        kept.append(sender)
        sender.setblocking(False)
        if source:
            sender.setsockopt(*FREE_SOURCE[family], 1)
            sender.bind((source, 0))
        sender.connect((address, int(port)))
        sender.send(b"out")
    elif kind == "ping":
        protocol, echo = (58, b"\x80\0\0\0\0\0\0\0") if ":" in address else (1, b"\x08\0\xf7\xff\0\0\0\0")
        for shape in (socket.SOCK_RAW, socket.SOCK_DGRAM):
            with suppress(OSError):
                socket.socket(family, shape, protocol).sendto(echo, (address, 0))
    elif kind == "unix":
        socket.socket(socket.AF_UNIX).connect(address.replace("@", "\0"))
    elif kind == "unix-datagram":
        socket.socketpair(socket.AF_UNIX, socket.SOCK_DGRAM)[0].sendto(b"out", address)
    elif kind == "own":
        for own, shape in (("127.0.0.1", socket.AF_INET), ("::1", socket.AF_INET6)):
            with socket.create_server((own, 80), family=shape):
                socket.create_connection((own, 80))
        print("loopback works")
    else:
        sys.exit(f"{kind} is no kind of probe")


for argument in sys.argv[1:]:
    with suppress(OSError):
        send(*argument.split(","))
# For the neighbour to be found, and the packets to leave.
time.sleep(0.3)
