"""Runs clang-tidy on the sources of a CMake build, in parallel and once for each file."""

import argparse
import json
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("build", type=Path, help="a folder with compile_commands.json")
    parser.add_argument("paths", type=Path, nargs="+", help="source files, or folders of them")
    parser.add_argument("--jobs", type=int, default=1)
    parser.add_argument("--program", default="clang-tidy")
    parser.add_argument("--extra-arg", action="append", default=[], help="a compiler flag")
    arguments = parser.parse_args()

    # Of a kernel's builds this keeps the last, which is for the widest instruction set.
    entries = json.loads((arguments.build / "compile_commands.json").read_text())
    commands = {Path(entry["file"]).resolve(): entry for entry in entries}
    sources: list[Path] = []
    for path in arguments.paths:
        found = [source for source in commands if source.is_relative_to(path.resolve())]
        if not found:
            parser.error(f"{arguments.build} compiles nothing in {path}")
        sources += found

    with tempfile.TemporaryDirectory() as database, ThreadPoolExecutor(arguments.jobs) as pool:
        Path(database, "compile_commands.json").write_text(json.dumps(list(commands.values())))
        tidy = [arguments.program, "--quiet", "-p", database]
        tidy += [f"--extra-arg={flag}" for flag in arguments.extra_arg]

        def passes(source: Path) -> bool:
            result = subprocess.run([*tidy, str(source)], capture_output=True, text=True)
            if result.returncode != 0:
                print(result.stdout + result.stderr, flush=True)
            return result.returncode == 0

        passed = sum(pool.map(passes, sources))
    print(f"clang-tidy: {passed} of {len(sources)} files pass")
    return int(passed < len(sources))


if __name__ == "__main__":
    sys.exit(main())
