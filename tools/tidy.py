"""Runs clang-tidy on a build's sources, except those that already passed as they are now.

A changed header is checked with the sources of its own folder. It seldom causes a finding in the
other sources that include it, so only `--dependents` checks those again.
"""

import argparse
import hashlib
import json
import os
import re
import shlex
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from importlib.metadata import version
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
# Outside the checkout, so that a fresh clone finds it.
PASSED = Path(os.environ.get("XDG_CACHE_HOME", Path.home() / ".cache")) / "fxx" / "tidy"
OWN_TO_THE_COMPILER = re.compile(r" -(o|c) \S+| -include \S+cmake_pch\S+")


def with_own_files(source: Path) -> list[Path]:
    """`source` and all that it includes of the project, be they headers or a folder's sources."""
    files = [source]
    for file in files:
        for name in re.findall(r'^#include "(.+)"', file.read_text(), re.MULTILINE):
            folders = (file.parent, ROOT / "src", ROOT / "include", ROOT)
            found = next(folder / name for folder in folders if (folder / name).exists()).resolve()
            if found not in files:
                files.append(found)
    return files


def fingerprint(files: list[Path], command: str) -> str:
    parts = [version("clang-tidy"), version("torch"), command.replace(str(ROOT), "")]
    parts += [file.read_text() for file in (ROOT / ".clang-tidy", *files)]
    return hashlib.sha256("\0".join(parts).encode()).hexdigest()


def check(build: Path, source: Path, command: str, dependents: bool) -> bool:
    files = with_own_files(source)
    folders = {file.parent for file in files if file.suffix != ".h"}
    nearby = [file for file in files if file.parent in folders]
    marks = [PASSED / fingerprint(each, command) for each in (nearby, files)]
    if not marks[dependents].exists():
        # The build may use warnings and an omp.h that only GCC has.
        options = ["--quiet", "--extra-arg=-Wno-unknown-warning-option", "--extra-arg=-fno-openmp"]
        options.append(f"--config-file={ROOT / '.clang-tidy'}")
        # Most of torch's templates are never used, and then need no parsing.
        flags = ["-fdelayed-template-parsing", "-Wno-delayed-template-parsing-in-cxx20"]
        flags += shlex.split(OWN_TO_THE_COMPILER.sub("", command))[1:]
        tidy = ["clang-tidy", *options, str(source), "--", *flags]
        done = subprocess.run(tidy, capture_output=True, text=True, cwd=build)
        if done.returncode != 0:
            print(done.stdout or done.stderr, flush=True)
            return False
        for mark in marks:
            mark.touch()
    return True


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("build", type=Path)
    parser.add_argument("--jobs", type=int, default=os.cpu_count())
    parser.add_argument("--dependents", action="store_true")
    options = parser.parse_args()
    PASSED.mkdir(parents=True, exist_ok=True)
    entries = json.loads((options.build / "compile_commands.json").read_text())
    commands = {Path(entry["file"]).resolve(): entry["command"] for entry in entries}
    # Not GoogleTest's, and not the precompiled headers.
    sources = [s for s in commands if "_deps" not in s.parts and "cmake_pch" not in s.name]
    with ThreadPoolExecutor(options.jobs) as pool:
        passed = list(
            pool.map(lambda s: check(options.build, s, commands[s], options.dependents), sources)
        )
    print(f"clang-tidy: {sum(passed)} of {len(passed)} files are clean")
    return 0 if passed and all(passed) else 1


if __name__ == "__main__":
    sys.exit(main())
