import argparse
import importlib.util
import re
import subprocess
import sys
import tempfile
from pathlib import Path

from scripts.check_vllm.findings import Comparison
from scripts.check_vllm.release import Release

ROOT = Path(__file__).parents[2]
USERS_OF_VLLM = ("engine", "frontend", "vllm_forms")


def main() -> int:
    parser = argparse.ArgumentParser(prog="make check-vllm")
    parser.add_argument("version", metavar="VERSION=", help="a release of vllm, such as 0.36.0")
    version = parser.parse_args().version
    with tempfile.TemporaryDirectory() as folder:
        install = ["uv", "pip", "install", "--quiet", "--no-deps", "--only-binary=:all:", f"--target={folder}"]
        if subprocess.run([*install, f"vllm=={version}"], timeout=1800, check=False).returncode:
            print(f"check-vllm: cannot get the wheel of vllm {version}", file=sys.stderr)
            return 2
        other = Release(Path(folder, "vllm"))
    installed = importlib.util.find_spec("vllm")
    assert installed and installed.origin
    own_names = set(re.findall(r"(\w+) = \d+;", "".join(path.read_text() for path in ROOT.glob("proto/**/*.proto"))))
    comparison = Comparison(Release(Path(installed.origin).parent), other, own_names)
    files = [path for package in USERS_OF_VLLM for path in (ROOT / "services" / package).rglob("*.py")]
    findings = comparison.findings(files, ROOT)
    for title, is_certain in ((f"vLLM {version} breaks", True), ("It also changes", False)):
        print(f"{title}:")
        lines = [f"  {each.place}: {each.text}" for each in findings if each.is_certain == is_certain]
        print("\n".join(lines) or "  nothing that its files show")
    return int(any(each.is_certain for each in findings))


if __name__ == "__main__":
    sys.exit(main())
