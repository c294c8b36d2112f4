"""Checks Python, memory, the working directory and Jupyter. An inapplicable check returns None."""

from __future__ import annotations

from pathlib import PureWindowsPath

from wincore_nb.doctor.check_outcome import CheckOutcome, format_pip_install, report_pass
from wincore_nb.doctor.environment_info import EnvironmentInfo
from wincore_nb.results.formatting import format_size, sanitize_text

_MIN_SHM_BYTES = 2**30
_MIN_COMMIT_BYTES = 6 * 2**30
_WIDGET_PACKAGES = ("ipywidgets", "anywidget", "plotly")


def check_pip(info: EnvironmentInfo) -> CheckOutcome:
    """Check that the `pip` on PATH installs into this Python."""
    if info.pip_matches_python:
        return report_pass(
            f"pip installs into {info.python}." if info.pip else "There is no other pip on PATH."
        )
    cause = f"`pip` is {info.pip}, which does not install into this Python, {info.python}."
    return CheckOutcome(
        "warning",
        cause,
        "In a notebook use %pip, not !pip. In a terminal:",
        format_pip_install(info, "PACKAGE"),
    )


def check_compiler(info: EnvironmentInfo) -> CheckOutcome:
    """Check for the C++ compiler that torch.compile needs for CPU code."""
    if info.compiler:
        return report_pass(f"Found {info.compiler}.")
    cause = "There is no C++ compiler on PATH, so torch.compile cannot build CPU code."
    if not info.is_windows:
        return CheckOutcome("info", cause, "Install g++; on Debian or Ubuntu:", "sudo apt install g++")
    return CheckOutcome(
        "info",
        cause,
        'Install Visual Studio Build Tools, and start Jupyter from its "x64 Native Tools Command Prompt".',
        "winget install Microsoft.VisualStudio.2022.BuildTools --override "
        '"--passive --add Microsoft.VisualStudio.Workload.VCTools --includeRecommended"',
    )


def check_shared_memory(info: EnvironmentInfo) -> CheckOutcome | None:
    """Check that /dev/shm has enough free space for DataLoader workers."""
    if info.shm_bytes is None:
        return None
    summary = f"/dev/shm has {format_size(info.shm_bytes[0])} free of {format_size(info.shm_bytes[1])}"
    if info.shm_bytes[0] >= _MIN_SHM_BYTES:
        return report_pass(f"{summary}.")
    fix = "Start the container with --shm-size=8g. If you cannot, limit the number of workers:"
    code = "wc.memory.recommended_dataloader_kwargs(batch_bytes=sum(t.nbytes for t in batch))"
    return CheckOutcome("warning", f"{summary}, so DataLoader workers can crash with a bus error.", fix, code)


def check_page_file(info: EnvironmentInfo) -> CheckOutcome | None:
    """Check that Windows has enough free commit space to start DataLoader workers."""
    if info.commit_bytes is None:
        return None
    free, total = info.commit_bytes
    page_file_size = format_size(max(0, total - info.ram_bytes))
    summary = f"{format_size(free)} of commit space is free, with a page file of {page_file_size}"
    if free >= _MIN_COMMIT_BYTES:
        return report_pass(f"{summary}.")
    fix = (
        "Run this, and under Advanced > Virtual memory set a page file of 32 GB or more on a disk with space."
    )
    cause = f"{summary}. DataLoader workers can fail to start, with WinError 1455."
    return CheckOutcome("warning", cause, fix, "SystemPropertiesPerformance")


def check_working_directory(info: EnvironmentInfo) -> CheckOutcome:
    """Check that OneDrive does not synchronize the working directory."""
    directory = PureWindowsPath(info.working_directory)  # ignores case, and accepts both path separators
    roots = [path for name, path in info.environment.items() if name.startswith("ONEDRIVE") and path]
    has_onedrive_name = any(part.lower().partition("-")[0].strip() == "onedrive" for part in directory.parts)
    if not has_onedrive_name and not any(map(directory.is_relative_to, roots)):
        return report_pass("OneDrive does not sync it.")
    cause = (
        f"OneDrive syncs {sanitize_text(info.working_directory, 200)}: it uploads each checkpoint, "
        "and locks the file during the upload."
    )
    return CheckOutcome("warning", cause, r"Use a directory outside OneDrive, such as C:\work.")


def check_widgets(info: EnvironmentInfo) -> CheckOutcome:
    """Check that live charts can load. A result from the page overrides the installed extensions."""
    if missing := [name for name in _WIDGET_PACKAGES if name not in info.packages]:
        fix = "Install this, also where the Jupyter server runs, and restart Jupyter."
        cause = f"Without {' and '.join(missing)}, charts are static images with no buttons."
        return CheckOutcome("warning", cause, fix, format_pip_install(info, " ".join(missing)))
    if info.widget_loaded:
        return report_pass("This page loaded a test widget.")
    consequence = "so live charts are static images with no zoom, Pause or Stop"
    if info.missing_extensions:
        names = info.missing_extensions
        cause = f"JupyterLab finds no matching extension for {' and '.join(names)}, {consequence}."
        fix = "Install into the environment that runs the Jupyter server, and restart the server."
        command = format_pip_install(info, f"--ignore-installed --no-deps {' '.join(names)}")
        return CheckOutcome("warning", cause, fix, command)
    if info.widget_loaded is False:
        fix = (
            "Install the kernel's version of anywidget into the environment that runs the Jupyter server, "
            "check that `jupyter labextension list` shows it and jupyterlab-manager as enabled, "
            "restart the server and reload the page."
        )
        return CheckOutcome("warning", f"This page did not load a test widget, {consequence}.", fix)
    subject = "The widget packages" if info.missing_extensions is None else "JupyterLab's widget extensions"
    return report_pass(f"{subject} are installed in this Python. No page was tested; %doctor does that.")


def check_widget_buttons(info: EnvironmentInfo) -> CheckOutcome | None:
    """Check that ipykernel delivers clicks on Pause and Stop while a cell runs."""
    if info.ipykernel is None:
        return None
    if info.delivers_events_during_cell:
        return report_pass(f"ipykernel {info.ipykernel} delivers clicks while a cell runs.")
    cause = f"ipykernel {info.ipykernel} queues clicks until the cell ends, so the buttons are not shown."
    fix = "Upgrade it, then restart the kernel."
    return CheckOutcome("warning", cause, fix, format_pip_install(info, '--upgrade "ipykernel>=7.4"'))


def check_tracebacks(info: EnvironmentInfo) -> CheckOutcome | None:
    """Report an IPython whose tracebacks are unreadable with the installed Pygments."""
    if not info.has_garbled_tracebacks:
        return None
    cause = "With Pygments 3, this IPython prints color codes such as ^[[33m in every traceback."
    fix = "Run `%colors nocolor`, or install Pygments 2 and restart the kernel."
    return CheckOutcome("warning", cause, fix, format_pip_install(info, '"pygments<3"'))
