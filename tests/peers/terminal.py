"""Plays a person at a terminal (`outside CMD…`), or the program that they run there (`inside`)."""

import fcntl
import os
import pty
import signal
import sys
import termios
import time


def outside(command: list[str]) -> None:
    pid, terminal = pty.fork()
    if pid == 0:
        termios.tcsetwinsize(0, (24, 80))
        os.execv(command[0], command)
    answers = {
        b"type": lambda: os.write(terminal, b"hello\n"),
        b"resize": lambda: termios.tcsetwinsize(terminal, (30, 100)),
        b"interrupt": lambda: os.write(terminal, b"\x03"),
    }
    try:
        for line in open(terminal, "rb", buffering=0):
            sys.stdout.buffer.write(line)
            answers.get(line.strip(), lambda: None)()
    except OSError:  # The other end has closed.
        pass
    sys.exit(os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]))


def inside() -> None:
    signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGINT, signal.SIGWINCH})
    print("size", *termios.tcgetwinsize(0))
    try:
        fcntl.ioctl(0, termios.TIOCSTI, b"x")
    except PermissionError:
        print("typing refused")
    print("type")
    print("read", open("/dev/tty").readline().strip())
    print("resize")
    signal.sigtimedwait({signal.SIGWINCH}, 20)
    print("size", *termios.tcgetwinsize(0))
    print("interrupt")
    signal.sigtimedwait({signal.SIGINT}, 20)
    time.sleep(0.3)
    print("interrupted", 1 + (signal.SIGINT in signal.sigpending()))


outside(sys.argv[2:]) if sys.argv[1] == "outside" else inside()
