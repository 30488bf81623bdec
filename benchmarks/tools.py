"""Installs outside programs, each in its own environment, so that they cannot change Baton's dependencies."""

import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
RESULTS = ROOT / "benchmarks" / "results"
INSTALL_SECONDS = 600


def install_tool(name: str, version: str) -> Path:
    """Returns the package's executable. Does nothing when that version is already installed."""
    environment = ROOT / ".tools" / name
    for command in (
        ["uv", "venv", "--quiet", "--allow-existing", "--python", sys.executable, str(environment)],
        ["uv", "pip", "install", "--quiet", "--python", str(environment), f"{name}=={version}"],
    ):
        subprocess.run(command, check=True, timeout=INSTALL_SECONDS)
    return environment / "bin" / name
