"""Real processes, really killed."""

import contextlib
import os
import signal
import socket
import subprocess
import sys
import time

import psutil


def start(flags, stderr=None, **environment):
    command = [sys.executable, "-m", "isoflop", *flags]
    return subprocess.Popen(command, stderr=stderr, env=os.environ | environment)


def free_address():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return f"127.0.0.1:{server.getsockname()[1]}"


def kill_when(flags, moment, delay=0.0):
    process = start(flags)
    while not moment() and process.poll() is None:
        time.sleep(0.002)
    time.sleep(delay)
    process.kill()
    assert process.wait() == -signal.SIGKILL


def wait_until_gone(others, seconds=60):
    deadline = time.monotonic() + seconds
    for process in others:
        with contextlib.suppress(psutil.NoSuchProcess):
            while process.status() != psutil.STATUS_ZOMBIE:
                assert time.monotonic() < deadline, f"{process} lives on"
                time.sleep(0.01)
