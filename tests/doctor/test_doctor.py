"""The doctor's checks, on simulated machines and on this one."""

import json
import os
import re
import subprocess
import sys
from dataclasses import replace

import pytest
import torch

import wincore_nb as wc
from tests.hardware.webgpu_adapters import create_adapter
from wincore_nb.doctor import environment_info, jupyter
from wincore_nb.doctor.environment_info import EnvironmentInfo, GpuInfo
from wincore_nb.doctor.report import run_checks
from wincore_nb.hardware import subprocess_probe, torch_build

GIB = 2**30
GPU = GpuInfo("cuda:0", "RTX 4090", capability=(8, 9), pcie_width=16, max_pcie_width=16, is_wddm=True)
HEALTHY = EnvironmentInfo(
    python=r"C:\My Work\python.exe",
    is_windows=True,
    torch="2.9.1+cu130",
    torch_cuda=(13, 0),
    architectures=["sm_75", "sm_80", "sm_86", "sm_90"],
    gpus=[GPU],
    driver="580.97",
    driver_cuda=(13, 0),
    packages={"triton", "ipywidgets", "anywidget", "plotly", "torchvision"},
    working_directory=r"C:\work",
    compiler="cl.exe",
    kernel_error="",
    shm_bytes=(8 * GIB, 8 * GIB),
    commit_bytes=(40 * GIB, 64 * GIB),
    watchdog_timeout_s=60,
    webgpu_adapters=[create_adapter("RTX 4090", "NVIDIA")],
    environment={"CUDA_LAUNCH_BLOCKING": "0", "ONEDRIVE": r"D:\Cloud"},
    missing_extensions=[],
    ipykernel="7.4.0",
    delivers_events_during_cell=True,
)


def override_gpu(**changes):
    return {"gpus": [replace(GPU, **changes)]}


def test_healthy_machine_passes_every_check():
    report = run_checks(HEALTHY)
    assert report.ok and [check.status for check in report.checks] == ["pass"] * 20


@pytest.mark.parametrize(
    ("changes", "check", "status", "expected_text"),
    [
        (
            {"torch_cuda": None},
            "torch_build",
            "critical",
            'python.exe" -m pip install --force-reinstall torch torchv',
        ),
        ({"torch_cuda": None, **override_gpu(capability=(6, 1))}, "torch_build", "critical", "/cu126"),
        ({"driver_cuda": (12, 4)}, "driver", "critical", "580 or newer"),
        ({"driver_cuda": (11, 4)}, "driver", "critical", "newest driver"),
        ({"gpus": [], "adapters": ["NVIDIA GeForce RTX 3060"]}, "driver", "critical", "RTX 3060 is present"),
        ({"gpus": []}, "driver", "warning", "--gpus all"),
        (override_gpu(capability=(12, 0)), "architecture", "critical", "is sm_120"),
        (
            {"driver_cuda": (12, 9), "torch_cuda": (12, 6), **override_gpu(capability=(12, 0))},
            "architecture",
            "critical",
            "/cu130",
        ),
        (
            override_gpu(usable=False, reason="CUDA_VISIBLE_DEVICES is ''"),
            "visible_gpus",
            "critical",
            "is ''",
        ),
        ({"kernel_error": "device-side assert triggered"}, "kernel_launch", "critical", "Restart the kernel"),
        ({"pip": r"C:\conda\pip.exe", "pip_matches_python": False}, "pip", "warning", "%pip"),
        ({"packages": HEALTHY.packages - {"triton"}}, "triton", "info", '"triton-windows<3.6"'),
        ({"compiler": None}, "compiler", "info", "BuildTools"),
        (override_gpu(capability=(7, 5)), "bfloat16", "info", "emulates"),
        (override_gpu(pcie_width=4), "pcie_link", "warning", "4 of its 16 lanes"),
        ({"shm_bytes": (2**26, 2**26)}, "shared_memory", "warning", "--shm-size"),
        ({"commit_bytes": (2 * GIB, 18 * GIB)}, "page_file", "warning", "1455"),
        ({"watchdog_timeout_s": 2}, "watchdog", "info", "TdrDelay"),
        ({"working_directory": r"d:\cloud\notebooks"}, "synced_folder", "warning", "OneDrive"),
        ({"working_directory": "/mnt/c/Users/x/OneDrive - Firm/a"}, "synced_folder", "warning", "OneDrive"),
        ({"environment": {"CUDA_LAUNCH_BLOCKING": "1"}}, "launch_blocking", "warning", "restart"),
        ({"environment": {"NVIDIA_TF32_OVERRIDE": "0"}}, "tf32_override", "info", "TF32 is disabled"),
        ({"environment": {"PYTORCH_NO_CUDA_MEMORY_CACHING": "1"}}, "memory_fraction", "warning", "slow"),
        (
            {"environment": {"PYTORCH_ALLOC_CONF": "per_process_memory_fraction:80"}},
            "memory_fraction",
            "critical",
            "from 0 to 1",
        ),
        (
            {"environment": {"NEURENIX_CUDA_LAUNCH_BLOCKING": "1"}},
            "launch_blocking",
            "info",
            "is CUDA_LAUNCH_BLOCKING=1",
        ),
        (
            {"webgpu_adapters": [], "no_webgpu_reason": "wgpu is not installed"},
            "webgpu",
            "info",
            "pip install wgpu",
        ),
        (
            {"webgpu_adapters": [create_adapter("llvmpipe", None, kind="software")]},
            "webgpu",
            "info",
            "software adapter",
        ),
        ({"packages": {"triton", "plotly"}}, "widgets", "warning", "pip install ipywidgets anywidget"),
        ({"missing_extensions": ["anywidget"]}, "widgets", "warning", "--no-deps anywidget"),
        ({"widget_loaded": False}, "widgets", "warning", "did not load"),
        ({"delivers_events_during_cell": False}, "widget_buttons", "warning", "ipykernel>=7.4"),
        ({"has_garbled_tracebacks": True}, "tracebacks", "warning", "pygments<3"),
        (override_gpu(usable=False, failure="NVML: GPU is lost"), "driver", "critical", "GPU is lost"),
    ],
)
def test_each_problem_fails_one_check_with_fix(changes, check, status, expected_text):
    report = run_checks(replace(HEALTHY, **changes))
    assert [(c.id, c.status) for c in report.checks if c.status != "pass"] == [(check, status)]
    assert report[check].fix and expected_text in str(report) and report.ok == (status == "info")


@pytest.mark.parametrize(
    ("built", "capability", "is_supported"),
    [
        ("sm_80", (8, 9), True),
        ("sm_86", (8, 0), False),
        ("sm_90 compute_90", (12, 0), True),
        ("sm_100", (12, 0), False),
        ("sm_100a compute_100a", (10, 3), False),
    ],
)
def test_architecture_accepts_same_generation_or_ptx(built, capability, is_supported):
    report = run_checks(replace(HEALTHY, architectures=built.split(), **override_gpu(capability=capability)))
    assert (report["architecture"].status == "pass") == is_supported


def test_driver_crash_is_isolated_in_subprocess(monkeypatch):
    monkeypatch.setattr(environment_info, "_DRIVER_PROGRAM", "import faulthandler; faulthandler._sigsegv()")
    report = wc.doctor.check_environment()
    assert not report.ok and "crashed" in report["driver"].message and report["widgets"].status == "pass"


def test_query_driver_describes_recorded_gpu(nvml):
    from wincore_nb.hardware.__main__ import query_driver

    nvml()
    driver_info = json.loads(json.dumps(query_driver()))
    assert driver_info["driver_cuda"] == [13, 0] and GpuInfo(**driver_info["gpus"][0]).pcie_width == 16


@pytest.mark.slow
@pytest.mark.skipif(sys.platform == "win32", reason="creates a shell script")
def test_pip_of_another_python_warns(tmp_path, monkeypatch):
    (tmp_path / "pip").write_text("#!/bin/sh\necho pip 24.0 from /elsewhere/pip '(python 3.9)'\n")
    (tmp_path / "pip").chmod(0o755)
    monkeypatch.setenv("PATH", f"{tmp_path}{os.pathsep}{os.environ['PATH']}")
    # torch.compile needs setuptools, which will not load once it has seen a search for pip.
    program = "import wincore_nb as wc; print(wc.doctor.check_environment()['pip'].status); import setuptools"
    assert subprocess.check_output([sys.executable, "-c", program], text=True).split() == ["warning"]


@pytest.mark.skipif(sys.platform == "win32", reason="pip is an executable there")
def test_pip_is_identified_by_its_shebang_without_running_it(tmp_path):
    (tmp_path / "other/bin").mkdir(parents=True)
    (tmp_path / "other/pyvenv.cfg").touch()
    (tmp_path / "other/bin/python3").symlink_to(sys.executable)
    for python, is_same in ((sys.executable, True), (tmp_path / "other/bin/python3", False)):
        (tmp_path / "pip").write_text(f"#!{python}\n")
        assert environment_info._is_pip_for_this_python(str(tmp_path / "pip")) == is_same


@pytest.mark.slow
@pytest.mark.windows
def test_command_prints_json_and_sets_exit_status(tmp_path):
    (tmp_path / "OneDrive").mkdir()
    (tmp_path / "OneDrive/json.py").write_text("raise SystemExit('a file of the user was run')")
    program = (
        "import os, sys, wincore_nb.cli.main as m; os.chdir(sys.argv[1]); sys.exit(m.main(sys.argv[2:]))"
    )
    command = [
        sys.executable,
        "-c",
        "import json, torch; " + program,
        tmp_path / "OneDrive",
        "doctor",
        "--json",
    ]
    process = subprocess.run(command, capture_output=True, stdin=subprocess.DEVNULL)
    checks = {check["id"]: check for check in json.loads(process.stdout)["checks"]}
    assert process.returncode == 1 and checks["synced_folder"]["status"] == "warning"
    assert "query failed" not in checks.get("driver", {}).get("message", "")


@pytest.mark.parametrize("driver_cuda", [(11, 8), (12, 4), (12, 9), (13, 0)])
@pytest.mark.parametrize("capability", [(5, 2), (7, 0), (7, 5), (9, 0), (10, 0), (12, 0)])
def test_recommended_build_is_released_and_runs_on_the_gpu_and_driver(capability, driver_cuda):
    releases = getattr(torch.cuda, "PYTORCH_RELEASES_CODE_CC", None)
    if torch.__version__ < "2.16" or not releases:
        pytest.skip("needs the release table of a current torch")
    report = run_checks(
        replace(HEALTHY, torch_cuda=None, driver_cuda=driver_cuda, **override_gpu(capability=capability))
    )
    check = report["torch_build"]
    major, minor = re.search(r"whl/cu(\d\d)(\d)", check.command).groups()
    built = [divmod(number, 10) for number in releases[f"{major}.{minor}"]["x86_64"]]
    assert any(each[0] == capability[0] and each <= capability for each in built)
    assert ("newest driver" in check.fix) == (driver_cuda[0] < int(major))


def test_blackwell_with_a_cuda_12_driver_needs_only_a_new_driver():
    check = run_checks(replace(HEALTHY, driver_cuda=(12, 9), **override_gpu(capability=(12, 0))))["driver"]
    assert check.status == "critical" and "newest driver" in check.fix and not check.command


@pytest.mark.parametrize("variable", ["FORCE_COLOR", "PYTHON_COLORS"])
def test_child_errors_have_no_escape_codes(monkeypatch, variable):
    monkeypatch.setenv(variable, "1")
    for flags in ([], ["-I"]):
        assert subprocess_probe.run_python_probe([*flags, "-c", "raise OSError('x')"], 60) == (
            None,
            "OSError: x",
        )


def test_full_check_reports_the_first_line_of_a_cuda_error(tmp_path, monkeypatch):
    (tmp_path / "torch.py").write_text("raise RuntimeError('CUDA error: no kernel image\\nCompile with DSA')")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(torch.version, "cuda", "13.0")
    assert (
        environment_info._launch_test_kernel(torch_build.get_torch_build(), full=True)
        == "RuntimeError: CUDA error: no kernel image"
    )


def test_extensions_must_be_on_the_jupyter_path_at_a_matching_version(tmp_path, monkeypatch):
    pytest.importorskip("jupyterlab")
    assert jupyter.find_missing_extensions() == []
    (tmp_path / "labextensions/anywidget").mkdir(parents=True)
    (tmp_path / "labextensions/anywidget/package.json").write_text('{"version": "0.9.0"}')
    monkeypatch.setenv("JUPYTER_PATH", str(tmp_path))
    assert jupyter.find_missing_extensions() == ["anywidget"]
    monkeypatch.setattr("jupyter_core.paths.jupyter_path", lambda name: [tmp_path / "empty"])
    assert jupyter.find_missing_extensions() == ["jupyterlab_widgets", "anywidget"]


def test_widget_check_trusts_the_page_over_the_local_extensions():
    remote_server = replace(HEALTHY, widget_loaded=True, missing_extensions=["anywidget"])
    assert run_checks(remote_server)["widgets"].status == "pass"
