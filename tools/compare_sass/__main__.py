"""Compares the SASS of the kernels that lockfiles/ pins between two commits, symbols aside.

Exits with 1 if a kernel differs or is on one side only, and with 2 if a side cannot be built. A kernel that has only
changed its name counts as the same. Builds are kept in build/sass.
"""

import argparse
import re
import subprocess
import sys
import tempfile
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from tools.compare_sass import builds, sass


def _code_of(commit: str | None, renames: list[list[str]], options: argparse.Namespace) -> dict[sass.Kernel, str]:
    def renamed(name: str) -> str:
        for pattern, replacement in renames:
            name = re.sub(pattern, replacement, name)
        return name

    print(f"Building {commit or 'the working tree'}", file=sys.stderr)
    with tempfile.TemporaryDirectory(prefix="jitattn-sass-") as folder:
        builds.export(commit, tree := Path(folder).resolve())
        configs = sorted(tree.glob("lockfiles/*.lock")) + [builds.VARIANTS] * options.variants
        target = {"arch": options.arch.split(",")} if options.arch else {}
        layers = [layer | target for config in configs for layer in builds.layers_of(config)]
        files = builds.build(tree, layers, lambda name: re.search(options.kernels, renamed(name)))
    with ThreadPoolExecutor() as pool:
        codes = pool.map(lambda path: sass.disassemble(path, builds.CACHE), files.values())
    kernels = {(renamed(name), arch): code for (name, arch), code in zip(files, codes, strict=True)}
    if len(kernels) < len(files):
        raise ValueError("--rename gives two kernels the same name.")
    return kernels


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m tools.compare_sass", description=__doc__)
    add = parser.add_argument
    add("old", help="a commit")
    add("new", nargs="?", help="a commit (default: the working tree)")
    add("--kernels", default="", metavar="REGEX", help="only those whose names match")
    add("--arch", metavar="TARGETS", help="with commas, in place of the lockfiles' targets")
    add("--variants", action="store_true", help="also float16, fp8, odd pages, hooks, block masks and RoPE")
    add("--diff", type=int, nargs="?", const=20, default=0, metavar="LINES", help="show the start of each difference")
    add("--rename", nargs=2, action="append", default=[], metavar=("REGEX", "TEXT"), help="rewrite OLD's names first")
    options = parser.parse_args()
    try:
        old, new = _code_of(options.old, options.rename, options), _code_of(options.new, [], options)
    except subprocess.CalledProcessError as error:
        parser.exit(2, f"{error.cmd[0]} failed, so nothing was compared.\n")
    except (ValueError, re.error) as error:
        parser.error(str(error))
    if not old and not new:
        parser.error(f"no kernel's name matches {options.kernels!r}")

    matches = list(sass.match(old, new))
    for verdict, before, after in sorted(matches, key=lambda each: each.verdict not in ("same", "renamed")):
        sides = list(dict.fromkeys(filter(None, (before, after))))
        print(f"{verdict:9}{sides[0][1]:8}{' -> '.join(name for name, _ in sides)}")
        if verdict == "differs" and options.diff:
            print(*(f"    {line}" for line in sass.diff(old[sides[0]], new[sides[0]])[: options.diff]), sep="\n")
    counts = Counter(each.verdict for each in matches)
    print(", ".join(f"{count} {verdict}" for verdict, count in counts.items()))
    return int(bool(counts.keys() - {"same", "renamed"}))


if __name__ == "__main__":
    sys.exit(main())
