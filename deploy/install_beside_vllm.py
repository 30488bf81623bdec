"""Installs Baton into a Python that already has vLLM, and leaves vLLM and torch alone. Run from the repository root."""

import subprocess
import sys
import tempfile
from importlib import metadata

import torch
from packaging.requirements import Requirement

# A CPU build of torch works with either variant of NIXL.
DEFAULT_CUDA = "13"


def vllm_bounds() -> str:
    """vLLM's own requirements as constraints, so that Baton's cannot move a package out of them."""
    requirements = [Requirement(line) for line in metadata.requires("vllm") or ()]
    return "".join(
        f"{requirement.name}{requirement.specifier}\n"
        for requirement in requirements
        if not requirement.marker or requirement.marker.evaluate({"extra": ""})
    )


def install(*arguments: str) -> None:
    options = ["--python", sys.executable, "--break-system-packages", "--compile-bytecode"]
    subprocess.run(["uv", "pip", "install", *options, *arguments], check=True)


def main() -> None:
    with tempfile.NamedTemporaryFile("w", suffix=".txt") as bounds:
        bounds.write(vllm_bounds())
        bounds.flush()
        install("--constraints", bounds.name, ".")
    # Resolving NIXL's dependencies would bring in both of its CUDA variants, and could replace torch.
    cuda_major = (torch.version.cuda or DEFAULT_CUDA).partition(".")[0]
    install("--no-deps", "--constraints", "constraints.txt", "nixl", f"nixl-cu{cuda_major}")


if __name__ == "__main__":
    main()
