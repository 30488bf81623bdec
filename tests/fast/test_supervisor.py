"""What `baton up` makes of its services' output."""

import sys

import pytest

from baton.cli.supervisor import Service, Supervisor
from baton.common.errors import StartError

WRITE_PIECES = """
import os, sys, time
for piece in sys.argv[1:]:
    os.write(2, piece.replace("HUGE", "x" * 3_000_000).encode())
    time.sleep(0.02)
sys.exit(1)
"""


async def fail_with(*pieces):
    supervisor = Supervisor(drain_seconds=1)
    supervisor.add(Service("worker", [sys.executable, "-c", WRITE_PIECES, *pieces]))
    with pytest.raises(StartError, match=r"^no such flag$"):
        await supervisor.run()


@pytest.mark.parametrize(
    "pieces",
    [
        ["loading\nbaton: no such flag\n"],
        ["loading\n", "baton: no such flag", "\n"],
        ["load", "ing\nbat", "on: no such", " flag"],
    ],
)
async def test_last_words_are_told_from_the_log_however_they_are_split(pieces, capfd):
    await fail_with(*pieces)
    assert capfd.readouterr().err == "loading\n"


async def test_a_huge_line_does_not_end_the_log(capfd):
    await fail_with("HUGE\n", "loading\n", "baton: no such flag\n")
    assert capfd.readouterr().err.endswith("\nloading\n")


async def test_a_service_that_cannot_be_run_stops_the_start(tmp_path):
    supervisor = Supervisor(drain_seconds=1)
    supervisor.add(Service("worker", [str(tmp_path / "missing")]))
    with pytest.raises(StartError, match=r"cannot run worker: .*No such file"):
        await supervisor.run()
