from stackbisect.suite.hardware import describe_hardware

SYS_CLASS = {
    "net/ens3/speed": "25000",
    "net/ens3/mtu": "9000",
    "net/veth12ab/mtu": "1500",
    "infiniband/mlx5_0/fw_ver": "28.39.1002",
    "infiniband/mlx5_0/ports/1/state": "1: DOWN",
    "infiniband/mlx5_0/ports/1/rate": "100 Gb/sec (2X HDR)",
}
PROGRAMS = {
    "tc": "qdisc mq 0: dev ib0 root\nqdisc tbf 8001: dev ens3 root refcnt 2 rate 20Mbit",
    "nvidia-smi": "92.00, 400.00 W, 1410 MHz, 16, Enabled, 81920 MiB\n"
    "92.00, 250.00 W, 1410 MHz, 16, Enabled, 81920 MiB",
}


def test_cards_ports_shaping_and_gpu_settings_are_described(tmp_path, monkeypatch):
    for name, text in SYS_CLASS.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{text}\n")
    for name, text in PROGRAMS.items():
        (tmp_path / name).write_text(f"#!/bin/sh\necho '{text}'\n")
        (tmp_path / name).chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path))
    found = describe_hardware(tmp_path)
    assert found.pop("GPU power limit") == "1 x 250.00 W, 1 x 400.00 W"
    assert {name: it for name, it in found.items() if not name.startswith("GPU")} == {
        "ens3 Mbit/s": "25000",
        "ens3 MTU": "9000",
        "ens3 shaping": "tbf rate 20Mbit",
        "mlx5_0 firmware": "28.39.1002",
        "mlx5_0 port 1 state": "1: DOWN",
        "mlx5_0 port 1 rate": "100 Gb/sec (2X HDR)",
    }
