"""Whatever a file says stays text, or is refused."""

import json
import zlib

import pytest
import torch

import gradwire as gw
from gradwire._capture.modules import annotating
from support.oracles import HOSTILE_NAME, hostile_message


def test_the_terminal_gets_no_control_characters():
    text = str(gw.describe(hostile_message()))
    assert text.replace("\n", "").isprintable()
    assert r"\x1b[2J\u202e" in text


def test_the_page_holds_names_only_as_data():
    description = gw.describe(hostile_message())
    page = description.to_html()
    assert "<img" not in page
    data = page.partition('type="application/json">')[2].partition("</script>")[0]
    assert json.loads(data)["modules"][1]["path"] == HOSTILE_NAME
    assert description._repr_html_().count("<") == 2


def message_with_notes(monkeypatch, change):
    def write(encoder, notes):
        outline = notes.outline
        fields = json.loads(
            json.dumps([outline.modules, outline.calls, outline.shapes, *notes[1:]])
        )
        encoder.add_notes(change(fields))

    model = torch.nn.Sequential(torch.nn.Linear(2, 2), torch.nn.ReLU())
    with gw.record(model) as record:
        output = model(torch.ones(1, 2))
    monkeypatch.setattr(annotating, "write_notes", write)
    return gw.dumps(output, record=record)


def packed(fields):
    return {"outline": zlib.compress(json.dumps(fields).encode())}


def places_in(nested, path=()):
    yield path
    if isinstance(nested, list):
        for index, item in enumerate(nested):
            yield from places_in(item, (*path, index))


@pytest.mark.parametrize("wrong", [None, -2, 1, 1 << 70, 1.5, "x", [], [[]], {"a": float("nan")}])
def test_any_field_of_the_notes_may_be_wrong(monkeypatch, wrong):
    places = []
    message_with_notes(monkeypatch, lambda fields: places.extend(places_in(fields)) or {})
    refused = 0
    for *path, last in places[1:]:

        def change(fields, path=path, last=last):
            inner = fields
            for index in path:
                inner = inner[index]
            inner[last] = wrong
            return packed(fields)

        blob = message_with_notes(monkeypatch, change)
        try:
            descriptions = gw.describe(blob), gw.describe(gw.loads(blob))
        except gw.FormatError:
            refused += 1
            continue
        for description in descriptions:
            json.dumps(
                [str(description), description.to_dict(), description.to_dot()], allow_nan=False
            )
    assert refused > len(places) // 4


@pytest.mark.parametrize(
    "note",
    [3, b"not zlib", zlib.compress(b"[" * 100_000), zlib.compress(b" " * (1 << 25) + b"[]")],
    ids=range(4),
)
def test_notes_that_cannot_be_unpacked(monkeypatch, note):
    with pytest.raises(gw.FormatError, match="notes cannot be read"):
        gw.describe(message_with_notes(monkeypatch, lambda _: {"outline": note}))


def test_unknown_notes_are_skipped(monkeypatch):
    blob = message_with_notes(monkeypatch, lambda _: {"later": torch.float32})
    assert gw.loads(blob).grad_fn.name() == "ReluBackward0"
    assert [op.name for op in gw.describe(blob).ops] == ["ones", "t", "addmm", "relu"]
