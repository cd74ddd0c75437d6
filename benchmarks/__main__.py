"""Run the suite on whatever back end JAX finds: python -m benchmarks [FOLDER] [--only NAME ...].

Each benchmark runs in a process of its own, and its tables go to FOLDER/figures.md under the
hardware and the versions. One that fails, for want of data or of a peer, leaves its error there.
"""

import argparse
import subprocess
import sys
from pathlib import Path

SUITE = (
    "exact",
    "sweep",
    "speed",
    "compilation",
    "efficiency",
    "multilevel",
    "interfaces",
    "sharding",
    "calibration",
    "hard_cases",
    "gp",
    "completion",
    "paper_completion",
    "toolkit",
    "applications",
)


def main() -> int:
    """The number of benchmarks that failed."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", nargs="?", type=Path, default=Path("results"))
    parser.add_argument("--only", nargs="+", choices=SUITE, default=SUITE, metavar="NAME")
    options = parser.parse_args()
    options.folder.mkdir(parents=True, exist_ok=True)
    failures = 0
    with (options.folder / "figures.md").open("w", encoding="utf-8") as report:
        for name in options.only:
            print(name, flush=True)
            print(f"# {name}\n", file=report, flush=True)
            command = [sys.executable, "-X", "utf8", "-m", f"benchmarks.{name}"]
            command += [str(options.folder)] if name == "paper_completion" else []
            command += [str(options.folder / "sweep.svg")] if name == "sweep" else []
            run = subprocess.run(command, stdout=report, stderr=subprocess.PIPE, encoding="utf-8")
            if run.returncode:
                failures += 1
                cause = run.stderr.strip().rpartition("\n")[2]
                for stream in (report, sys.stderr):
                    print(
                        f"Failed with status {run.returncode}: {cause}\n", file=stream, flush=True
                    )
    return failures


if __name__ == "__main__":
    sys.exit(main())
