"""Put into wheels/ what `make gpu-check` needs on an x86-64 Linux machine that has torch, and no network.

    python -m tests.gpu.pack_wheels installed.txt --python 3.12

installed.txt names that machine's packages, as `pip freeze` there prints them. They are used whatever their versions.
"""

import argparse
import re
import shutil
import subprocess
import sys
import tempfile
import tomllib
from pathlib import Path

from tests.gpu.check import ROOT, WHEELS

# These are large, and the checks use neither trackers nor object stores, and convert only a few kilobytes.
LEFT_OUT = ["wandb", "gigatoken", "botocore", "boto3", "oci", "google-cloud-storage"]
LEFT_OUT += ["azure-identity", "azure-storage-blob", "azure-storage-file-datalake"]
FOR_THE_CHECKS = ["pytest", "hypothesis", "peft", "fsspec"]
_PLATFORMS = [*(f"manylinux_2_{glibc}_x86_64" for glibc in range(5, 29)), "manylinux2014_x86_64", "manylinux1_x86_64"]


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("installed", type=Path)
    parser.add_argument("--python", required=True, metavar="3.N", help="that machine's version")
    args = parser.parse_args()
    if not args.installed.is_file():
        parser.error(f"{args.installed} is not a file. Write it on that machine with: pip freeze > installed.txt")
    installed = re.findall(r"^[A-Za-z0-9][\w.-]*", args.installed.read_text(encoding="utf-8-sig"), re.MULTILINE)
    if "torch" not in installed:
        parser.error(f"{args.installed} does not name torch, which is too large to pack. Install it there first.")
    wanted = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["dependencies"] + FOR_THE_CHECKS

    with tempfile.TemporaryDirectory() as scratch:
        Path(scratch, "wanted.txt").write_text("\n".join(wanted))
        Path(scratch, "absent.txt").write_text("\n".join(installed + LEFT_OUT))
        target = ["--python-version", args.python, "--only-binary", ":all:"]
        resolve = ["pip", "compile", "--quiet", "wanted.txt", "--excludes", "absent.txt", "--output-file", "pins.txt"]
        resolve += ["--constraints", ROOT / "constraints.txt", "--python-platform", "x86_64-manylinux_2_28"]
        download = ["download", "--quiet", "--no-deps", "--requirement", "pins.txt", "--dest", "wheels"]
        download += [option for platform in _PLATFORMS for option in ("--platform", platform)]
        for tool, arguments in (("uv", resolve), ("pip", download)):
            if status := subprocess.run([sys.executable, "-m", tool, *arguments, *target], cwd=scratch).returncode:
                sys.exit(status)
        WHEELS.mkdir(exist_ok=True)
        for earlier in WHEELS.glob("*.whl"):  # two versions of one package could not be installed
            earlier.unlink()
        shutil.copytree(Path(scratch, "wheels"), WHEELS, dirs_exist_ok=True)
    sizes = [wheel.stat().st_size for wheel in WHEELS.glob("*.whl")]
    print(f"{len(sizes)} wheels, {sum(sizes) / 2**20:.0f} MiB, are in {WHEELS}. Copy the checkout with that folder.")


if __name__ == "__main__":
    main()
