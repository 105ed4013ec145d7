import os
import subprocess
import sys
import time

import pytest

from isoflop.data.workers import Workers
from isoflop.errors import UserError

SCRIPT = """
import os
from isoflop.data.workers import Workers

print("started")
parent = os.getpid()

def square(number):
    assert os.getpid() != parent
    return number * number

print(list(Workers(2).map("", square, range(20))))
"""


def test_a_script_needs_no_main_guard_and_runs_once(tmp_path):
    (tmp_path / "script.py").write_text(SCRIPT)
    ran = subprocess.run([sys.executable, tmp_path / "script.py"], capture_output=True, text=True)
    assert (ran.stdout, ran.stderr) == (f"started\n{[n * n for n in range(20)]}\n", "")


def test_an_error_is_raised_without_waiting_for_the_other_workers():
    def work(number):
        if number == 0:
            raise UserError("bad input")
        time.sleep(10**6)

    with pytest.raises(UserError, match="bad input"):
        Workers(2).for_each("", work, range(2))


def test_a_worker_that_dies_is_reported():
    with pytest.raises(UserError, match="A worker process died"):
        Workers(2).for_each("", os._exit, [1, 1])
