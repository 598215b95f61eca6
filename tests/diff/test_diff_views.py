"""A verdict as text, as data, as a page and as a case, and the commands."""

import json
from functools import partial
from html.parser import HTMLParser

import pytest
import torch
from torch import nn

import gradwire as gw
from gradwire._cli import main
from gradwire._diff import execution
from support.processes import run_python
from support.steps import kernel, mlp, recorded

MARKUP = '</td><script>alert("1")</script>\x1b[2J'
# A case must need torch alone.
WITHOUT_GRADWIRE = (
    "import runpy, sys; sys.modules['gradwire'] = None; "
    "sys.argv = sys.argv[1:]; runpy.run_path(sys.argv[0], run_name='__main__')"
)


def gelus(name="1"):
    models = [mlp(nn.GELU()), mlp(nn.GELU("tanh"), torch.bfloat16)]
    for model in models:
        model._modules = {name if key == "1" else key: m for key, m in model._modules.items()}
    return list(map(recorded, models))


def wrong_tanh():
    with kernel("tanh", lambda x: 2.002 * (2 * x).sigmoid() - 1.001):
        return recorded(mlp())


class Page(HTMLParser):
    def __init__(self, text):
        super().__init__()
        self.tags, self.text = [], ""
        self.feed(text)

    def handle_starttag(self, tag, attributes):
        self.tags.append((tag, dict(attributes)))

    def handle_data(self, data):
        self.text += data


def test_the_data_is_strict_json_with_the_error_at_each_module():
    found = gw.diff(*gelus())
    data = json.loads(json.dumps(found.to_dict(), allow_nan=False))
    for name in "kind", "phase", "module", "op", "file", "line", "name", "undecided":
        assert data[name] == getattr(found, name)
    rows = {row["module"]: row for row in data["modules"] if row["phase"] == "forward"}
    assert rows["0"]["in_float64"] < 1e-14 < 1e-5 < rows["1"]["in_float64"] < rows["1"]["as_run"]


def test_the_page_plots_each_row_and_keeps_names_as_text(tmp_path):
    found = gw.diff(*gelus(MARKUP))
    assert found.module == MARKUP
    assert "\x1b" not in str(found)
    text = found.to_html(tmp_path / "diff.html")
    assert (tmp_path / "diff.html").read_text() == text
    page = Page(text)
    tags = [tag for tag, _ in page.tags]
    assert "script" not in tags
    assert MARKUP.replace("\x1b", "\\x1b") in page.text
    assert tags.count("polyline") == 3
    assert tags.count("circle") == 3 * len(found.to_dict()["modules"])
    assert found._repr_html_().startswith("<iframe sandbox")


def test_every_kind_has_every_view():
    a = recorded(mlp())
    others = a, recorded(mlp(dtype=torch.half)), recorded(mlp(), x=torch.ones(8, 16)), gelus()[0]
    found = [*map(partial(gw.diff, a), others), gw.diff(wrong_tanh())]
    assert [each.kind for each in found] == ["equal", "rounding", "input", "program", "kernel"]
    for each in found:
        json.dumps(each.to_dict(), allow_nan=False)
        assert str(each).partition("\n")[0] in Page(each.to_html()).text


def test_a_case_shows_the_fault_with_torch_alone(tmp_path):
    gw.diff(wrong_tanh()).save_case(tmp_path / "a new" / "kernel")
    gw.diff(*gelus()).save_case(tmp_path / "program")
    printed = run_python("-c", WITHOUT_GRADWIRE, tmp_path / "a new/kernel/case.py").stdout
    recorded_error, present_error = (float(line.split()[-1]) for line in printed.splitlines()[-2:])
    assert "aten::tanh" in printed
    assert present_error < 1e-6 < 9e-4 < recorded_error < 1.1e-3
    printed = run_python("-c", WITHOUT_GRADWIRE, tmp_path / "program/case.py").stdout
    assert "'approximate': 'tanh'" in printed
    assert 1e-5 < float(printed.split()[-1]) < 1e-3


def test_a_case_is_not_taken_from_a_file_that_was_overwritten(tmp_path):
    gw.save(wrong_tanh(), path := tmp_path / "run.gw")
    found = gw.diff(path)
    path.write_bytes(b"")
    with pytest.raises(gw.Error, match="overwritten"):
        found.save_case(tmp_path / "case")


def test_a_verdict_with_no_op_has_no_case(tmp_path):
    with pytest.raises(gw.Error, match="no single op"):
        gw.diff(recorded(mlp()), recorded(mlp())).save_case(tmp_path / "case")
    assert not (tmp_path / "case").exists()


def test_only_long_work_shows_progress(capsys, monkeypatch):
    runs = gelus()
    gw.diff(*runs)
    assert capsys.readouterr().err == ""
    monkeypatch.setattr(execution, "_DELAY_SECONDS", 0)
    gw.diff(*runs)
    assert "diff: " in capsys.readouterr().err


@pytest.fixture
def command(capsys, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("GRADWIRE_KEY", raising=False)
    for name, record in zip(("a.gw", "run b.gw"), gelus(), strict=True):
        gw.save(record, name)

    def run(*arguments, status=0):
        assert main(arguments) == status
        return capsys.readouterr()

    return run


def test_the_status_of_diff_says_whether_the_difference_is_real(command, tmp_path):
    assert command("diff", "a.gw", "a.gw").out.startswith("Equal")
    assert command("diff", "run b.gw").out.startswith("Only rounding")
    options = "-o", "d.html", "--case", "case"
    assert "forward of module 1." in command("diff", "a.gw", "run b.gw", *options, status=3).out
    assert "<svg" in (tmp_path / "d.html").read_text()
    assert (tmp_path / "case" / "case.py").exists()
    assert json.loads(command("diff", "a.gw", "run b.gw", "--json", status=3).out)["op"] == "gelu"
    assert "missing.gw" in command("diff", "a.gw", "missing.gw", status=1).err


@pytest.mark.parametrize(
    "arguments", [("diff", "a.gw", "-o", "d.png"), ("replay", "a.gw", "-o", "a.gw")]
)
def test_an_output_that_cannot_be_right_is_wrong_usage(command, arguments):
    with pytest.raises(SystemExit, match="2"):
        command(*arguments)


def test_replay_prints_findings_and_saves_its_run(command, monkeypatch):
    assert "No findings" in command("replay", "a.gw", "--dtype", "bfloat16", "--output", "c.gw").out
    assert command("diff", "a.gw", "c.gw").out.startswith("Only rounding")
    gw.save(recorded(mlp(torch.sqrt), values=False), "nan.gw")
    assert "NaN is in the output of sqrt" in command("replay", "nan.gw", "--device", "cpu").out
    assert "'nowhere'" in command("replay", "a.gw", "--device", "nowhere", status=1).err
    monkeypatch.setenv("GRADWIRE_KEY", "key")
    assert "signature" in command("replay", "a.gw", status=1).err


def test_inspect_says_what_a_record_discloses(command):
    model = mlp(nn.Dropout())
    gw.save({"run": recorded(model, torch.optim.SGD(model.parameters(), 0.1))}, "step.gw")
    summary = json.loads(command("inspect", "step.gw", "--json").out)
    sizes = summary["bytes"]
    assert sizes["weight"] == sum(each.nbytes for each in model.parameters())
    assert (sizes["input"], sizes["draw"], sizes["value"]) == (8 * 16 * 4, 8 * 16 * 4, 0)
    assert sizes["result"] > 2 * sizes["weight"]
    assert summary["records"][0]["ops"]["update"] == 6
    assert "Dropout" in [each["class"] for each in summary["modules"]]
    text = command("inspect", "step.gw", "--all").out
    assert all(part in text for part in ("6 update ops, with values", "steps.py", "4.weight"))
    assert "ok" in command("verify", "step.gw").out
    assert "Linear" in command("graph", "step.gw").out


def test_inspect_and_verify_need_no_torch_for_a_record(command):
    program = "import sys; from gradwire._cli import main; "
    program += "assert main(['inspect', 'a.gw']) == main(['verify', 'a.gw']) == 0; "
    run_python("-c", program + "assert 'torch' not in sys.modules")
