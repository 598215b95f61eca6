"""The fuzzers' corpus, replayed under AddressSanitizer and UBSan with the ordinary compiler."""

import os

from fuzz_targets import HERE, TARGETS, compile_core, link_target, unpack_corpus

from support.c_programs import run_program

COMPILER = os.environ.get("CC", "cc")


def test_the_corpus_gives_no_finding(tmp_path):
    assert set(TARGETS) == {path.stem for path in HERE.glob("*.c")} - {"replay_corpus"}
    objects = compile_core(tmp_path, COMPILER, "-O0")  # Compiling takes longer than the run.
    for target in TARGETS:
        program = link_target(tmp_path, target, COMPILER, HERE / "replay_corpus.c", *objects)
        inputs = unpack_corpus(target, tmp_path / f"{target}-corpus")
        assert int(run_program(program, *inputs)) == len(inputs) > 10
