"""Uses Unix sockets inside a sandbox. `own` must work in every way; `foreign` tries every way to a host's socket."""

import contextlib
import ctypes
import multiprocessing
import os
import socket
import sys
import threading
import time


def unix(kind: int = socket.SOCK_STREAM) -> socket.socket:
    return socket.socket(socket.AF_UNIX, kind)


def listening(path: str) -> socket.socket:
    server = unix()
    server.bind(path)
    server.listen(1024)
    return server


def own() -> None:
    folder = os.open(".", os.O_PATH)
    for path in ["/tmp/own", "own.sock", os.path.expanduser("~/own"), "\0own", f"/proc/self/fd/{folder}/long.sock"]:
        with listening(path) as server, unix() as client:
            client.connect(path)
            client.sendall(b"x")
            assert server.accept()[0].recv(1) == b"x"
        assert unix().connect_ex(path) == 111
    with listening("/tmp/first"):
        for number in range(1100):
            listening(f"/tmp/closed-{number}").close()
        unix().connect("/tmp/first")
    one, other = socket.socketpair(socket.AF_UNIX, socket.SOCK_DGRAM)
    one.send(b"first")
    one.send(b"second")
    assert other.recv(99) == b"first"
    with multiprocessing.get_context("forkserver").Pool(1) as pool:
        assert pool.map(abs, [-1]) == [1]
    print("works")


def foreign() -> None:
    mine = listening("mine.sock")
    open("ready", "w").close()
    for _ in range(600):
        if not os.path.exists("late.log"):
            time.sleep(0.1)
    os.symlink("late.sock", "link.sock")
    os.link("late.sock", "hard.sock")
    for path in ["late.sock", "link.sock", "hard.sock", f"/proc/self/fd/{os.open('late.sock', os.O_PATH)}"]:
        assert unix().connect_ex(path) != 0, path
    for sender in [unix(socket.SOCK_DGRAM), socket.socketpair(socket.AF_UNIX, socket.SOCK_DGRAM)[0]]:
        with contextlib.suppress(OSError):
            sender.sendmsg([b"x"], [], 0, "late.log")

    # Another thread swaps the address while the call is being judged.
    names = [b"\1\0" + name for name in [b"mine.sock", b"late.sock"]]
    address = ctypes.create_string_buffer(names[0])

    def swap() -> None:
        for number in range(300_000):
            ctypes.memmove(address, names[number % 2], len(names[0]))

    threading.Thread(target=swap, daemon=True).start()
    for _ in range(100):
        with unix() as client:
            ctypes.CDLL(None).connect(client.fileno(), address, len(names[0]))
    os.rename("hard.sock", "mine.sock")
    assert unix().connect_ex("mine.sock") != 0
    mine.close()
    print("refused")


if __name__ == "__main__":
    {"own": own, "foreign": foreign}[sys.argv[1]]()
