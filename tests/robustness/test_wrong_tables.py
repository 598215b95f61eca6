"""Each rule of docs/format.md, broken by a second writer that keeps the checksums right."""

import pytest
import torch

import gradwire as gw
from support import specification as spec
from support.compare import assert_bit_equal
from support.specification import Encoded, Op, Writer, counted, numbers, row, sized, tagged

HAS_GRAD, HAS_BASE, RETAINS_GRAD = 8, 16, 64


def test_the_specification_is_enough_to_write_a_message():
    writer = Writer()
    x = torch.randn(3, requires_grad=True)
    plain = {"a": [1, -2, 2.5, None, True], "b": (b"bytes", "text", torch.float64)}
    leaf, root = writer.tensor(x, spec.REQUIRES_GRAD), writer.tensor(x.sin(), spec.HISTORY)
    graph = spec.program([Op("aten::sin", (leaf,))], {1: spec.value(0)})
    sections = {
        spec.NAMES: counted([numbers(0, 0) + sized(b"x") + sized(b"")]),
        spec.GRAPH: numbers(1) + graph,
    }
    y, loaded = gw.loads(writer.message([root, plain], sections, key=b"key"), key=b"key")
    y.sum().backward()
    assert loaded == plain
    assert_bit_equal(gw.leaves(y)["x"].grad, x.detach().cos())


def test_both_writers_seal_a_message_alike():
    message = gw.dumps(torch.randn(300_000))
    assert spec.seal(*spec.unseal(message))[64:] == message[64:]


def viewing(*geometry, **options):
    writer = Writer()
    return writer.message(writer.view(writer.storage(16, bytes(16)), *geometry, **options))


def with_block(*fields, data=bytes(16)):
    writer = Writer()
    writer.storages, writer.data = [numbers(16) + sized(b"") + counted([numbers(*fields)])], data
    return writer.message(writer.view(0, [4], [1]))


def sparse(layout, *parts):
    writer = Writer()
    for part in (*map(torch.tensor, parts), torch.ones(2)):
        writer.tensor(part)
    return writer.message(writer.sparse(layout, [2, 2], range(len(parts) + 1)))


def with_grad(values):
    writer = Writer()
    writer.tensor(values)
    flags = spec.REQUIRES_GRAD | HAS_GRAD
    return writer.message(writer.view(writer.storage(16), [4], [1], flags=flags, links=[0]))


def holding(item, sections=None):
    return Writer().message(item, sections)


def section(tag, contents):
    return numbers(tag) + sized(contents)


NOTHING = section(spec.OBJECT, spec.term(None))
WRONG = {
    "view past the end": (lambda: viewing([5], [1]), "outside its storage"),
    "view offset": (lambda: viewing([4], [1], 1), "outside its storage"),
    "view overflow": (lambda: viewing([2**32 + 1, 2], [2**32, 1]), "outside its storage"),
    "elements overflow": (lambda: viewing([2**40, 2**40], [0, 0]), "malformed"),
    "empty overflow": (lambda: viewing([2**62, 2**62, 0], [1, 1, 1]), "malformed"),
    "unknown flag": (lambda: viewing([4], [1], flags=2**20), "out of range"),
    "leaf with history": (lambda: viewing([4], [1], flags=3), "contradict"),
    "real conjugate": (lambda: viewing([4], [1], flags=256), "contradict"),
    "retaining leaf": (lambda: viewing([4], [1], flags=RETAINS_GRAD), "contradict"),
    "its own base": (lambda: viewing([4], [1], flags=HAS_BASE, links=[0]), "base"),
    "its own grad": (lambda: viewing([4], [1], flags=1 | HAS_GRAD, links=[0]), "malformed"),
    "integer leaf": (lambda: viewing([4], [1], flags=1, dtype=torch.int32), "malformed"),
    "grad shape": (lambda: with_grad(torch.ones(5)), "malformed"),
    "grad dtype": (lambda: with_grad(torch.ones(4).long()), "malformed"),
    "block offset": (lambda: with_block(1, 6, 0, 16, 4, 16, 0), "outside its storage"),
    "block stride": (lambda: with_block(1, 6, 0, 16, 0, 8, 1, 2, 9), "outside its storage"),
    "block size": (lambda: with_block(1, 6, 0, 8, 0, 16, 0, data=bytes(8)), "block"),
    "block codec": (lambda: with_block(1, 6, 99, 16, 0, 16, 0), "block"),
    "spare data": (lambda: with_block(1, 6, 0, 16, 0, 16, 0, data=bytes(17)), "fill its data"),
    "coo index": (lambda: sparse(1, [[0, 1], [0, 2**40]]), "malformed"),
    "coo negative": (lambda: sparse(1, [[0, 1], [0, -1]]), "malformed"),
    "csr rows": (lambda: sparse(2, [0, 2**30, 2], [0, 1]), "malformed"),
    "csr column": (lambda: sparse(2, [0, 1, 2], [0, 2]), "malformed"),
    "no such tensor": (lambda: holding(row(0)), "refers to tensor 0"),
    "value in the object": (lambda: holding(spec.value(0)), "outside any program"),
    "unknown tag": (lambda: holding(Encoded(numbers(99))), "unknown tag"),
    "long list": (lambda: holding(Encoded(numbers(16, 2**31))), "cut short"),
    "two terms": (lambda: holding(Encoded(numbers(0, 0))), "follow a term"),
    "long number": (lambda: holding(Encoded(b"\x03" + b"\xff" * 10 + b"\x01")), "cut short"),
    "bad text": (lambda: holding(Encoded(numbers(12) + sized(b"\xff"))), "UTF-8"),
    "bad digits": (lambda: holding(Encoded(numbers(11) + sized(b"0xg"))), "digits"),
    "bad device": (lambda: holding(Encoded(numbers(14) + sized(b"moon"))), "device"),
    "list as key": (lambda: holding(Encoded(numbers(20, 1, 16, 0, 0))), "unhashable"),
    "object array": (lambda: holding(tagged("ndarray", ("|O", (1,), "C"), None)), "objects"),
    "skew of no storage": (lambda: spec.seal(NOTHING + section(9, b"\0\1")), "skews"),
    "no object": (lambda: spec.seal(b""), "no object"),
    "repeated section": (lambda: spec.seal(NOTHING * 2), "repeated"),
    "sections out of order": (lambda: spec.seal(NOTHING + section(2, b"\0")), "order"),
    "dirty padding": (lambda: spec.seal(NOTHING + b"\0\1"), "padding"),
    "graph parameters": (lambda: holding(0, {10: b"\0" + spec.program([], {}, 1)}), "parameters"),
    "graph outputs": (lambda: holding(0, {10: b"\0" + spec.program([], [])}), "outputs"),
}


@pytest.mark.filterwarnings("ignore:Sparse")
@pytest.mark.parametrize("case", WRONG)
def test_a_broken_rule_is_a_format_error(case):
    make, text = WRONG[case]
    with pytest.raises(gw.FormatError, match=text):
        gw.loads(make(), graph=False)


def test_a_class_is_never_imported_or_called_by_name(tmp_path):
    command = f"touch {tmp_path / 'made'}"
    for kind in "enum", "subclass", "named_tuple", "dataclass":
        assert gw.loads(holding(tagged(kind, "os.system", (command,)))) == (command,)
    assert not (tmp_path / "made").exists()


def test_an_unknown_optional_section_and_a_newer_minor_version_are_read():
    extra = {1: b"first", 7: b"", 13: b"\xff" * 300, 2**40 + 1: b"last"}
    writer = Writer()
    message = writer.message(writer.tensor(torch.arange(3)), extra, version=(1, 9))
    assert gw.loads(message).tolist() == [0, 1, 2]


@pytest.mark.parametrize(
    ("make", "text"),
    [
        (lambda: Writer().message(None, version=(2, 0)), r"version 2\.0"),
        (lambda: Writer().message(None, version=(1, 3), flags=2), r"version 1\.3"),
        (lambda: Writer().message(Encoded(numbers(99)), version=(1, 3)), r"version 1\.3"),
        (lambda: holding(None, {12: b"new"}), "section, number 12"),
        (lambda: holding(tagged("quaternion", None, None)), "quaternion"),
    ],
)
def test_what_only_a_newer_gradwire_can_read_says_so(make, text):
    with pytest.raises(gw.FormatError, match=f"{text}.*newer gradwire"):
        gw.loads(make())
