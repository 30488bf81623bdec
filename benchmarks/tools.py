"""Installs outside programs, each in its own environment, so that they cannot change Baton's dependencies."""

import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
RESULTS = ROOT / "benchmarks" / "results"
INSTALL_SECONDS = 600


def install_beside(name: str, *requirements: str) -> Path:
    """For a package that must run in vLLM's own process. Returns the folder to put on its PYTHONPATH."""
    folder = ROOT / ".tools" / name
    command = ["uv", "pip", "install", "--quiet", "--python", sys.executable, "--no-deps", f"--target={folder}"]
    subprocess.run([*command, *requirements], check=True, timeout=INSTALL_SECONDS)
    return folder


def install_tool(name: str, version: str) -> Path:
    """Returns the package's executable. Does nothing when that version is already installed."""
    environment = ROOT / ".tools" / name
    for command in (
        ["uv", "venv", "--quiet", "--allow-existing", "--python", sys.executable, str(environment)],
        ["uv", "pip", "install", "--quiet", "--python", str(environment), f"{name}=={version}"],
    ):
        subprocess.run(command, check=True, timeout=INSTALL_SECONDS)
    return environment / "bin" / name
