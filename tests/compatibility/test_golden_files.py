"""Files that version 1 wrote load for ever, and no damage to them goes unnoticed."""

import io
import json

import pytest
import torch
from golden_cases import CASES, FOLDER, golden

import gradwire as gw
from support import specification as spec
from support.mutations import load_mutations
from support.processes import in_fresh_process

EXPECTED = json.loads((FOLDER / "expected.json").read_text())
each_file = pytest.mark.parametrize("name", CASES)
pytestmark = pytest.mark.filterwarnings("ignore:Sparse", "ignore:ComplexHalf", "ignore:replaying")


def assert_matches(seen, expected, path):
    if isinstance(expected, dict):
        assert seen.keys() == expected.keys(), path
        for key in expected:
            assert_matches(seen[key], expected[key], f"{path}[{key!r}]")
    elif isinstance(expected, list):
        for index, (item, wanted) in enumerate(zip(seen, expected, strict=True)):
            assert_matches(item, wanted, f"{path}[{index}]")
    elif isinstance(expected, float):
        assert seen == pytest.approx(expected, rel=1e-4, abs=1e-5), path
    else:
        assert seen == expected, path


@each_file
def test_a_golden_file_gives_what_it_gave(name):
    torch.seed()
    assert_matches(CASES[name][1](golden(name)), EXPECTED[name], name)


def test_the_files_cover_every_section_and_builtin_of_a_graph():
    assert {path.stem for path in FOLDER.glob("*.gw")} == CASES.keys() == EXPECTED.keys()
    tags = {tag for name in CASES for tag in spec.sections_of(spec.unseal(golden(name))[0])}
    assert tags == {spec.STORAGES, spec.TENSORS, spec.OBJECT, spec.NAMES, spec.GRAPH, spec.NOTES}
    graphs = golden("lifted") + golden("recorded")
    for builtin in "attach", "freeze", "as_strided", "mask", "fill_mask", "dropout", "traced":
        assert f"gw::{builtin}".encode() in graphs


def count_refusals(message, changes):
    """Of the changes to each byte, and of each truncation as bytes and as a stream."""
    damaged, refused = bytearray(message), 0
    for position, byte in enumerate(message):
        for change in changes(position):
            damaged[position] = byte ^ change
            refused += is_refused(gw.loads, damaged)
        damaged[position] = byte
        refused += is_refused(gw.loads, message[:position])
        refused += is_refused(gw.load, io.BytesIO(message[:position]))
    return refused


def is_refused(read, source):
    try:
        read(source, graph=False)
    except gw.FormatError:
        return True
    return False


@each_file
def test_a_change_to_any_byte_and_any_truncation_is_refused(name):
    message = golden(name)
    assert count_refusals(message, lambda position: [1 + position % 255]) == 3 * len(message)


@pytest.mark.slow
@pytest.mark.timeout(1800)
@each_file
def test_every_change_to_every_byte_is_refused(name):
    message = golden(name)
    assert count_refusals(message, lambda _: range(1, 256)) == 257 * len(message)


@pytest.mark.parametrize("count", [100, pytest.param(3000, marks=pytest.mark.slow)])
@each_file
def test_changed_metadata_with_repaired_checksums_loads_or_is_refused(name, count):
    assert in_fresh_process(load_mutations, golden(name), count, timeout=280) < count
