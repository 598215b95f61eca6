"""Runs the manual's examples, and follows its links. `support.pages` says how a page is run."""

import re
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch

import gradwire
from gradwire._cli import COMMANDS
from support.pages import follow, has_examples
from support.processes import run_python

ROOT = Path(__file__).parent.parent
PAGES = [*sorted(ROOT.glob("*.md")), *sorted(ROOT.glob("docs/**/*.md"))]
LINK = re.compile(r"\]\((?!\w+:)([^)#\s]*)#?([^)\s]*)\)")
FENCED = re.compile(r"```.*?```", re.DOTALL)
CHAT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def save_tiny_chat_model(folder):
    """`from_pretrained` takes a folder of the model's name before it asks the hub."""
    from tokenizers import Tokenizer, models
    from transformers import LlamaConfig, LlamaForCausalLM, PreTrainedTokenizerFast

    letters = Tokenizer(models.BPE({chr(code): code for code in range(128)}, []))
    PreTrainedTokenizerFast(tokenizer_object=letters).save_pretrained(folder)
    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_attention_heads": 2}
    config = LlamaConfig(vocab_size=128, num_hidden_layers=4, **sizes)
    LlamaForCausalLM(config).to(torch.bfloat16).save_pretrained(folder)


@pytest.mark.parametrize(
    "page", [page for page in PAGES if has_examples(page.read_text())], ids=lambda page: page.name
)
@pytest.mark.parametrize(
    "forks",
    [pytest.param(True, id="forked"), pytest.param(False, id="new", marks=pytest.mark.slow)],
)
def test_examples_run(page, forks, tmp_path):
    if f'"{CHAT_MODEL}"' in page.read_text():
        save_tiny_chat_model(tmp_path / CHAT_MODEL)
    follow(page.read_text(), tmp_path, forks)


@pytest.mark.pretrained
def test_the_real_chat_model_learns_what_its_page_shows(tmp_path):
    text = (ROOT / "docs" / "how-to" / "hugging-face.md").read_text()
    follow(text, tmp_path)
    assert f"```text\n{(tmp_path / 'far.txt').read_text()}```" in text


@pytest.mark.parametrize(
    ("text", "error"),
    [
        ("# Title\n```python\nx = 1\n```\nText.\n```python\nassert x == 2\n```\n", "line 7"),
        ("```sh\nfalse\ntrue\n```\n", "line 2 has status 1"),
        ("```console\n$ echo one two\none three\n```\n", "line 2 should print"),
        ("```python\n# a.py\nprint(1)\n```\n```console\n$ python a.py\n2\n```\n", "line 6 printed"),
        ("<!-- background -->\n```sh\nexit 3\n```\n```sh\nsleep 60\n```\n", "line 3 has status 3"),
    ],
)
def test_a_failing_example_is_reported_with_its_line(text, error, tmp_path):
    with pytest.raises(AssertionError, match=error):
        follow(text, tmp_path)


SERVER_PAGE = """
```python
# server.py
import pathlib, time
try:
    pathlib.Path("address").write_text("127.0.0.1:7000")
    time.sleep(60)
finally:
    pathlib.Path("saved").write_text("on the way out")
```
<!-- background -->
```sh
python server.py
```
```sh
until test -s address; do sleep 0.02; done
test $(cat address) = 127.0.0.1:7000
```
<!-- interrupt -->
```console
$ cat \\
    saved
on ... out
```
"""


def test_a_page_may_have_files_and_terminals(tmp_path):
    follow(SERVER_PAGE, tmp_path)
    assert (tmp_path / "address").read_text() != "127.0.0.1:7000"


def anchors_of(page):
    headings = re.findall(r"^#+ (.*)", FENCED.sub("", page.read_text()), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def test_links_lead_to_files_and_headings():
    broken = []
    for page in PAGES:
        prose = re.sub(r"`[^`\n]*`", "", FENCED.sub("", page.read_text()))
        for path, anchor in LINK.findall(prose):
            target = page.parent / path if path else page
            if not target.exists() or (anchor and anchor not in anchors_of(target)):
                broken.append(f"{page.name} links to {path}#{anchor}")
    assert not broken, "\n".join(broken)


def test_the_api_page_has_every_public_name():
    page = (ROOT / "docs" / "api.md").read_text()
    assert sorted(re.findall(r"^::: gradwire\.(\w+)$", page, re.MULTILINE)) == dir(gradwire)


def test_the_command_line_page_has_every_command():
    page = (ROOT / "docs" / "cli.md").read_text()
    assert [name for name in COMMANDS if not re.search(rf"^\| \[?`{name}\b", page, re.M)] == []


# Stands for a loaded machine: gloo's threads get the processor, and the GIL, as late as they can.
LATE_THREADS = """
import os, pathlib, sys, time
import torch.distributed

def join(backend, join=torch.distributed.init_process_group):
    rank = int(sys.argv[2])
    os.sched_setaffinity(0, {sorted(os.sched_getaffinity(0))[-rank]})
    join(backend, init_method=f"file://{os.getcwd()}/meeting", rank=rank, world_size=2)
    time.sleep(0.3)  # The threads name themselves.
    for task in pathlib.Path("/proc/self/task").iterdir():
        if "gloo_runloop" in (task / "comm").read_text():
            os.sched_setscheduler(int(task.name), os.SCHED_IDLE, os.sched_param(0))
    sys.setswitchinterval(5)

os.environ["GLOO_SOCKET_IFNAME"] = "lo"
torch.distributed.init_process_group = join
exec(open("train_ranks.py").read())
end = time.monotonic() + 0.1
while time.monotonic() < end:
    pass
"""


@pytest.mark.slow
def test_the_ranks_of_the_resume_page_end_cleanly_under_load(tmp_path):
    page = (ROOT / "docs" / "how-to" / "resume.md").read_text()
    for name, code in re.findall(r"```python\n# (\w+\.py)\n(.*?)```", page, re.DOTALL):
        (tmp_path / name).write_text(code)
    with ThreadPoolExecutor(2) as pool:
        runs = [pool.submit(run_python, "-c", LATE_THREADS, "2", x, cwd=tmp_path) for x in "01"]
    assert [run.result().returncode for run in runs] == [0, 0]
