import json
import shutil
import zipfile
from functools import partial

import pytest

from stackbisect.cli.main import main
from tests.support.in_process import apart
from tests.support.libcuda import pretend_driver
from tests.support.manual import typed
from tests.support.nvidia import H100, SPLIT_A100
from tests.support.schemas import validate

pytest_plugins = ["tests.binaries.samples"]


@pytest.fixture
def inspect(capsys):
    def inspect(*arguments):
        status = main(["inspect", *map(str, arguments)])
        captured = capsys.readouterr()
        return status, captured.out + captured.err

    return inspect


def test_the_listing_gives_each_kernel_and_its_targets(inspect, samples):
    status, output = inspect(samples["whole.so"])
    assert status == 0
    assert output.splitlines() == [
        "whole.so: 5 kernels",
        "  ready to run    sm_50, sm_70, sm_80, PTX 80",
        "    anonymous",
        "    c_linkage",
        "    file_local",
        "    scale_buffer_k (2 instances)",
        "",
        "5 kernels in all.",
    ]


def test_the_listing_warns_only_of_a_link_that_lost_targets(inspect, samples):
    status, output = inspect(samples["faulty-with-vendor.so"])
    assert status == 0
    assert "warning: 5 kernels compiled for sm_50, sm_70, sm_80, PTX 80" in output
    assert "warning" not in inspect(samples["linked.so"])[1]


@pytest.mark.parametrize(
    ("name", "options", "expected_status", "words"),
    [
        ("whole.so", "--gpu v100 --gpu sm_80", 0, "pass: all 5 kernels"),
        ("faulty.so", "--gpu V100", 1, "only relocatable code for sm_70"),
        ("whole.so", "--gpu V100 --gpu K80", 1, "no ready-to-run code for K80 (sm_37):"),
        ("whole.so", "--gpu H100", 0, "PTX only"),
        ("whole.so", "--gpu H100 --driver 535.104.05", 1, "needs driver 550"),
        ("cpu.so", "", 0, "No CUDA kernels found."),
        ("cpu.so", "--gpu V100", 2, "no CUDA kernels to judge"),
        ("whole.so", "--gpu V1000", 2, "Did you mean 'V100'?"),
        ("whole.so", "--gpu V100 --driver 12.4", 2, "not a driver version"),
        ("whole.so", "--driver 535", 2, "Add --gpu"),
    ],
)
def test_the_exit_status_follows_the_verdict(
    inspect, samples, name, options, expected_status, words
):
    status, output = inspect(samples[name], *options.split())
    assert status == expected_status
    assert words in output


@pytest.mark.parametrize(
    ("content", "words"),
    [
        (None, "No such file"),
        (b"", "it is empty"),
        (b"print('hello')\n", "not an ELF file, a static library or a wheel"),
        (b"\x7fELF\x02\x01\x01", "cut short"),
        (b"PK\x03\x04 and no more", "the wheel is damaged"),
    ],
)
def test_a_file_that_cannot_be_read_is_a_usage_error(inspect, tmp_path, content, words):
    path = tmp_path / "input"
    if content is not None:
        path.write_bytes(content)
    status, output = inspect(path, "--gpu", "V100")
    assert status == 2
    assert f"Cannot read {path}: " in output
    assert words in output


def _wheel(path, members):
    with zipfile.ZipFile(path, "w") as wheel:
        for name, content in members.items():
            wheel.writestr(name, content)
    return path


_DLL = b"MZ".ljust(512, b"\0")


@pytest.mark.parametrize("flags", [[], ["--gpu", "V100"]])
def test_windows_files_are_refused_as_such(inspect, tmp_path, flags):
    (dll := tmp_path / "q.dll").write_bytes(_DLL)
    wheel = _wheel(tmp_path / "q.whl", {"q/q.lib": b"!<arch>\nno ELF index", "q/q.dll": _DLL})
    for path in (dll, wheel, tmp_path):
        status, output = inspect(path, *flags)
        assert status == 2
        assert "q.dll, are not read" in output
        assert "for Linux" in output


def test_a_dll_beside_a_linux_library_is_noted_and_a_launcher_is_not(samples, tmp_path):
    members = {"q.so": samples["whole.so"].read_bytes(), "q.dll": _DLL, "cli.exe": _DLL}
    _wheel(tmp_path / "horovod.whl", members)
    ran = typed("stackbisect inspect horovod.whl --gpu A100", cwd=tmp_path)
    assert ran.code == 0 and "all 5 kernels have ready-to-run code for A100" in ran.unwrapped
    assert "Windows files are not read: q.dll." in ran.text


def test_a_wheel_with_a_library_for_each_cuda_names_the_one_that_runs(inspect, samples, tmp_path):
    builds = {"q/libq_cuda118.so": "namesakes.so", "q/libq_cuda124.so": "whole.so"}
    wheel = _wheel(tmp_path / "q.whl", {k: samples[it].read_bytes() for k, it in builds.items()})
    status, output = inspect(wheel, "--gpu", "NVIDIA A100-SXM4-80GB")
    assert status == 0
    assert "A100 (sm_80) in libq_cuda124.so; other builds lack it: libq_cuda118.so" in output
    status, output = inspect(wheel, "--gpu", "K80")
    assert status == 1
    assert "in libq_cuda118.so and libq_cuda124.so" in output


def test_an_empty_argument_is_not_the_current_directory(inspect):
    assert inspect("")[0] == 2


def test_file_names_stay_text(inspect, samples, tmp_path):
    shutil.copy(samples["faulty.so"], tmp_path / "[bold]\x1b[2J.so")
    output = inspect(tmp_path, "--gpu", "V100")[1]
    assert "[bold]\\x1b[2J.so: 5 kernels" in output
    (tmp_path / "\x1b[2J.so").touch()
    assert "\x1b" not in output + inspect(tmp_path)[1]


def test_json_gives_each_kernels_code_and_the_verdict(samples):
    flags = [samples["faulty-with-vendor.so"], "--gpu", "V100", "--json"]

    code, printed, said = apart("inspect", *flags)

    found = validate(json.loads(printed), "listing", closed=True)
    (kernel,) = (it for it in found["kernels"] if it["name"] == "scale_buffer_k")
    assert (code, found["verdict"], "at-risk: " in said) == (1, "at-risk", True)
    assert (kernel["at_risk_on"], "sm_70" in kernel["relocatable"]) == (["V100"], True)


@pytest.fixture
def host(samples, monkeypatch, tmp_path):
    return partial(pretend_driver, monkeypatch, samples.environment, tmp_path)


@pytest.mark.parametrize(
    ("name", "driver", "flags", "status", "verdicts"),
    [
        ("whole.so", {}, [], 0, ("pass", "pass", "pass")),
        ("whole.so", {"JIT": 0}, [], 1, ("pass", "wrong", "wrong")),
        ("faulty.so", {"JIT": 0}, [], 1, ("at-risk", "wrong", "wrong")),
        ("faulty.so", {}, ["--gpu=H100"], 0, ("at-risk", "pass", "pass")),
        ("faulty.so", {}, ["--gpu=V100"], 1, ("at-risk", "pass", "at-risk")),
        ("unlinked.so", {}, [], 1, ("at-risk", "not-run", "at-risk")),
        ("adjacent-links.so", {}, [], 1, ("at-risk", "not-run", "at-risk")),
    ],
)
def test_a_load_wins_for_its_own_gpu_and_both_verdicts_are_shown(
    samples, host, name, driver, flags, status, verdicts
):
    host(H100, **driver)
    code, printed, said = apart("inspect", samples[name], "--load", "--json", *flags)
    found = validate(json.loads(printed), "listing", closed=True)
    read, seen, last = verdicts
    assert (found["load"]["static_verdict"], found["load"]["verdict"], found["verdict"]) == verdicts
    assert f"read from the file: {read}: " in said and f"asked of the driver: {seen}: " in said
    assert (code, "overrules" in said) == (status, (read == "pass") != (last == "pass"))


def test_a_wheel_is_loaded_on_a_mig_instance(inspect, samples, host, tmp_path):
    host(
        SPLIT_A100, JIT=0, AT_LOAD='if (strncmp(getenv("CUDA_VISIBLE_DEVICES"), "MIG-", 4)) abort()'
    )
    members = {f"q/{name}": samples[name].read_bytes() for name in ("faulty.so", "whole.so")}
    status, output = inspect(_wheel(tmp_path / "q.whl", members), "--load")
    answers = [line.split()[-1] for line in output.splitlines() if line.startswith("  the driver")]
    assert (status, answers) == (1, ["CUDA_ERROR_JIT_COMPILER_NOT_FOUND", "loads"])


def test_a_load_without_a_working_driver_is_the_machines_fault(inspect, samples, host):
    host(H100, INIT_ERROR=803)
    status, output = inspect(samples["faulty.so"], "--load")
    assert status == 3 and "CUDA_ERROR_SYSTEM_DRIVER_MISMATCH" in output


@pytest.mark.parametrize(
    ("name", "flags", "words"),
    [
        ("cpu.so", ["--load"], "no CUDA kernels"),
        ("whole.so", ["--timeout=5"], "Add --load"),
        ("whole.so", ["--load", "--timeout=0"], "above 0"),
        ("whole.so", ["--load", "--gpu=V100", "--driver=535"], "own driver"),
    ],
)
def test_a_load_that_makes_no_sense_is_refused(inspect, samples, name, flags, words):
    status, output = inspect(samples[name], *flags)
    assert status == 2 and words in output
