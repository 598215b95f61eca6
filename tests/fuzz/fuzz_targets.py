"""Builds the fuzz targets. As a program, it fuzzes them with libFuzzer, which needs clang.

A finding is written to build/fuzz/. With --keep, the corpus is replaced by the fewest inputs that
reach all the code that the run did.
"""

import argparse
import subprocess
import zipfile
from pathlib import Path

HERE = Path(__file__).parent
ROOT = HERE.parents[1]
TARGETS = sorted(path.stem for path in (HERE / "corpus").glob("*.zip"))
FLAGS = ["-std=c11", "-O1", "-g", "-ffp-contract=off", "-D_GNU_SOURCE=1", "-Icsrc"]
SANITIZERS = ["-fsanitize=address,undefined", "-fno-sanitize-recover=all"]


def compile_core(folder, compiler, *flags):
    """The objects of all the C code that needs neither Python nor a GPU."""
    sources = [
        path
        for path in (ROOT / "csrc").glob("*/*.c")
        if path.parent.name not in ("binding", "cuda")
    ]
    objects = [folder / f"{path.parent.name}_{path.stem}.o" for path in sources]
    for source, output in zip(sources, objects, strict=True):
        command = [compiler, *FLAGS, *SANITIZERS, *flags, "-c", source, "-o", output]
        subprocess.run(command, cwd=ROOT, check=True)
    return objects


def link_target(folder, target, compiler, *arguments):
    command = [compiler, *FLAGS, *SANITIZERS, HERE / f"{target}.c", *arguments, "-lm", "-pthread"]
    subprocess.run([*command, "-o", folder / target], cwd=ROOT, check=True)
    return folder / target


def unpack_corpus(target, folder):
    with zipfile.ZipFile(HERE / "corpus" / f"{target}.zip") as archive:
        folder.mkdir(exist_ok=True)
        return [archive.extract(name, folder) for name in archive.namelist()]


def keep_corpus(program, found):
    fewest = found.with_name(f"{program.name}-fewest")
    fewest.mkdir()
    subprocess.run([program, "-merge=1", "-use_counters=0", fewest, found], check=True)
    with zipfile.ZipFile(HERE / "corpus" / f"{program.name}.zip", "w") as archive:
        for path in sorted(fewest.iterdir()):
            name = zipfile.ZipInfo(path.name[:10])
            archive.writestr(name, path.read_bytes(), zipfile.ZIP_DEFLATED)
            path.unlink()
    fewest.rmdir()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("targets", nargs="*", default=TARGETS, help=", ".join(TARGETS))
    parser.add_argument("--seconds", type=int, default=600, help="for each target")
    parser.add_argument("--keep", action="store_true")
    arguments = parser.parse_args()
    folder = ROOT / "build" / "fuzz"
    folder.mkdir(parents=True, exist_ok=True)
    objects = compile_core(folder, "clang", "-fsanitize=fuzzer-no-link")
    for target in arguments.targets:
        program = link_target(folder, target, "clang", "-fsanitize=fuzzer", *objects)
        found = folder / f"{target}-corpus"
        unpack_corpus(target, found)
        options = ["-max_len=4096", "-timeout=60", "-print_final_stats=1", "-verbosity=0"]
        seconds = f"-max_total_time={arguments.seconds}"
        subprocess.run([program, found, seconds, *options], cwd=folder, check=True)
        if arguments.keep:
            keep_corpus(program, found)


if __name__ == "__main__":
    main()
