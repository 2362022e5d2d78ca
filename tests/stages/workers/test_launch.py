"""What `--nproc` shows to other users and machines, with processes that are started as a user's are."""

import ipaddress
import os
import signal
import sys
from pathlib import Path

import pytest
from harness import PIPELINE, differences, start, victim_run, wait, wait_until


def listening(pid):
    """The addresses of a process's listening TCP sockets, as the kernel lists them."""
    own = {os.path.realpath(path).rpartition("/")[2] for path in Path(f"/proc/{pid}/fd").iterdir()}
    tables = [path.read_text().splitlines()[1:] for path in Path(f"/proc/{pid}/net").glob("tcp*")]
    for row in (line.split() for table in tables for line in table):
        if row[3] == "0A" and f"socket:[{row[9]}]" in own:
            words = [row[1][at : at + 8] for at in range(0, row[1].index(":"), 8)]
            yield ipaddress.ip_address(b"".join(int(each, 16).to_bytes(4, sys.byteorder) for each in words))


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_workers_listen_on_loopback_only_and_show_no_settings(digits, tmp_path, unbroken):
    out, marker = tmp_path / "run", tmp_path / "marker"
    harm = {"HARM": "SIGSTOP 0:training 8 1", "HARM_ONCE": str(marker)}
    # A cluster's profile may name another interface, for jobs on several nodes.
    launcher = start(victim_run(digits, out, nproc=2), PIPELINE, GLOO_SOCKET_IFNAME="absent0", **harm)
    try:
        wait_until(lambda: marker.exists() and marker.read_text())
        workers = Path(f"/proc/{launcher.pid}/task/{launcher.pid}/children").read_text().split()
        addresses = [list(listening(pid)) for pid in (launcher.pid, *workers)]
        commands = [Path(f"/proc/{pid}/cmdline").read_text() for pid in workers]
        os.kill(int(marker.read_text()), signal.SIGCONT)
    finally:
        code, output = wait(launcher)
    assert len(workers) == 2 and all(addresses)
    assert all(each.is_loopback for found in addresses for each in found), addresses
    assert not any(digits.name in command for command in commands)
    assert code == 0 and differences(out, unbroken(2)) == [], output
