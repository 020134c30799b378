import os
import subprocess

import pytest

from harness.deploy import boot, launcher
from harness.deploy.boot import BootEntry
from harness.deploy.messages import Boot
from tests.support.booting import STAND_INS
from tests.support.commands import wait_until

THEIRS = b"MAILTO=me\n0 3 * * * backup caf\xe9\n"


@pytest.fixture
def home(tmp_path, monkeypatch):
    home = tmp_path / "100% o'mine"
    home.mkdir()
    (home / "start.sh").write_text('echo "ran $1" >~/ran\n')
    (home / "crontab").write_bytes(THEIRS)
    monkeypatch.setenv("HOME", str(home))
    monkeypatch.setenv("PATH", f"{STAND_INS}:{os.environ['PATH']}")
    monkeypatch.setattr(boot, "_cron_runs", lambda: True)
    return home


def what_ran(home):
    return wait_until(lambda: (home / "ran").exists() and (home / "ran").read_text())


def test_cron_gets_one_line_and_keeps_the_users(home):
    entry, other = BootEntry("orin-1", home / "start.sh"), BootEntry("orin-10", home / "none")
    assert [entry.add(), other.add(), entry.add()] == [Boot.CRON] * 3
    assert (home / "crontab").read_bytes().count(b"@reboot") == 2
    other.remove()
    subprocess.run(["cron"], input=b"")
    assert what_ran(home) == "ran retry\n"
    entry.remove()
    assert (home / "crontab").read_bytes() == THEIRS


def test_systemd_takes_over_once_the_user_may_linger(home):
    entry = BootEntry(None, home / "start.sh")
    entry.add()
    (home / "systemd").mkdir()
    assert entry.add() is Boot.SYSTEMD
    assert (home / "crontab").read_bytes() == THEIRS
    entry.start(Boot.SYSTEMD)
    assert what_ran(home) == "ran \n"
    entry.remove()
    assert not list(home.rglob("*.service"))


def test_a_crontab_that_cannot_be_read_is_not_written(home):
    (home / "cron.deny").touch()
    assert BootEntry(None, home / "start.sh").add() is Boot.NOTHING
    assert (home / "crontab").read_bytes() == THEIRS


def test_a_crontab_without_cron_starts_nothing(home, monkeypatch):
    monkeypatch.setattr(boot, "_cron_runs", lambda: False)
    assert BootEntry(None, home / "start.sh").add() is Boot.NOTHING


def test_a_clone_that_shares_the_home_folder_starts_only_its_own_agent(home, monkeypatch):
    monkeypatch.setenv("TRTFLEET_STATE", str(home / "state"))
    monkeypatch.setattr(BootEntry, "start", lambda *_: None)

    def starts_here(name):
        agent = launcher.Launcher(name)
        agent.start(agent.script_for(["touch", str(home / name)], "token"))
        subprocess.run(["sh", home / f"state/boot/agent-{name}.sh"], check=True)
        return (home / name).exists()

    real = launcher.hardware_id
    monkeypatch.setattr(launcher, "hardware_id", lambda: "0123456789ab")
    assert starts_here("repaired")  # A board whose card was replaced is no known other machine.
    monkeypatch.setattr(launcher, "hardware_id", real)
    assert starts_here("own")
    monkeypatch.setattr(launcher, "hardware_id", lambda: "0123456789ab")
    assert not starts_here("clone")
