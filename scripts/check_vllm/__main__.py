import argparse
import gc
import importlib.util
import re
import subprocess
import sys
import tempfile
from collections import defaultdict
from collections.abc import Iterable
from pathlib import Path

from scripts.check_vllm.findings import Comparison, Finding
from scripts.check_vllm.release import read_package

ROOT = Path(__file__).parents[2]
USERS_OF_VLLM = ("engine", "frontend", "vllm_forms")


def main() -> int:
    parser = argparse.ArgumentParser(prog="make check-vllm")
    parser.add_argument("version", metavar="VERSION=", help="a release of vllm, such as 0.36.0")
    version = parser.parse_args().version
    gc.disable()  # it would only search syntax trees, which all stay in use
    with tempfile.TemporaryDirectory() as folder:
        install = ["uv", "pip", "install", "--quiet", "--no-deps", "--only-binary=:all:", f"--target={folder}"]
        if subprocess.run([*install, f"vllm=={version}"], timeout=1800, check=False).returncode:
            print(f"check-vllm: cannot get the wheel of vllm {version}", file=sys.stderr)
            return 2
        other = read_package(Path(folder, "vllm"), "vllm")
    installed = importlib.util.find_spec("vllm")
    assert installed and installed.origin
    pinned = read_package(Path(installed.origin).parent, "vllm")
    baton: dict[str, str] = {}
    for package in USERS_OF_VLLM:
        baton |= read_package(ROOT / "services" / package, f"baton.{package}")
    message_fields = re.findall(r"(\w+) = \d+;", "".join(path.read_text() for path in ROOT.glob("proto/**/*.proto")))

    findings = Comparison(baton, pinned, other, message_fields).findings()
    breaks = [each for each in findings if each.breaks]
    broken = {each.text for each in breaks}
    _print(f"vLLM {version} breaks", breaks)
    _print("It also changes", (each for each in findings if each.text not in broken))
    return int(bool(breaks))


def _print(title: str, findings: Iterable[Finding]) -> None:
    """Each change once, with the places in Baton that it touches."""
    places: dict[str, list[str]] = defaultdict(list)
    for each in sorted(findings, key=lambda each: (each.module, each.line, each.text)):
        path = each.module.replace("baton", "services", 1).replace(".", "/")
        places[each.text] += [f"{path}.py:{each.line}"] if path else []
    print(f"{title}:")
    for text, where in places.items():
        print(f"  {text}", *where, sep="\n      ")
    if not places:
        print("  nothing that its files show")


if __name__ == "__main__":
    sys.exit(main())
