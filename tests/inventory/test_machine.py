import pytest

from inventory.probe.machine import VARIABLE, lasting_id, machine_id
from tests.support.jetsons import write

IMAGE = {"etc/machine-id": "0123456789abcdef0123456789abcdef\n"}
BOOT = "proc/sys/kernel/random/boot_id"


def card(name, address, assigned=0):
    files = {"address": address, "addr_assign_type": assigned, "device/vendor": "0x8086"}
    return {f"sys/class/net/{name}/{file}": f"{text}\n" for file, text in files.items()}


def id_of(root, files):
    for path, text in files.items():
        write(root / path, text)
    return machine_id(root)


@pytest.mark.parametrize(
    "hardware",
    [
        lambda n: {"proc/device-tree/serial-number": f"142122301234{n}\0"},
        lambda n: {
            "proc/device-tree/serial-number": "0000\0",
            **card("eth0", f"48:b0:2d:00:00:0{n}"),
        },
        lambda n: {"proc/driver/nvidia/gpus/0/information": f"GPU UUID: \t GPU-1234567{n}-ab-cd\n"},
    ],
)
def test_machines_of_one_image_differ_and_each_lasts(tmp_path, hardware):
    first, second = (id_of(tmp_path / str(n), IMAGE | hardware(n)) for n in (1, 2))
    assert first != second
    reflashed = {"etc/machine-id": "f" * 32, BOOT: "next", **card("a", "00:01:00:00:00:01", 1)}
    assert id_of(tmp_path / "1", reflashed) == first


def test_with_no_hardware_to_see_the_boot_or_the_variable_tells(tmp_path, monkeypatch):
    assert id_of(tmp_path, IMAGE | {BOOT: "1"}) != id_of(tmp_path, {BOOT: "2"})
    monkeypatch.setenv(VARIABLE, "rack 3")
    assert machine_id(tmp_path) == machine_id() and "rack" not in machine_id()


def test_the_lasting_id_outlasts_a_reboot_with_no_hardware_to_see(tmp_path):
    before = id_of(tmp_path, IMAGE | {BOOT: "first"}), lasting_id(tmp_path)
    after = id_of(tmp_path, {BOOT: "next"}), lasting_id(tmp_path)
    assert (before[0] == after[0], before[1] == after[1]) == (False, True)
