"""Runs the manual's examples.

The ```python blocks of a page form one script, run by a new interpreter in an empty folder. A block
after the line `<!-- background -->` is a script of its own, such as a server: it starts before the
page's script and is ended after it.
"""

import contextlib
import re
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest

import gradwire
from support.processes import run_python

ROOT = Path(__file__).parent.parent
PAGES = [*sorted(ROOT.glob("*.md")), *sorted(ROOT.glob("docs/**/*.md"))]
BLOCK = re.compile(
    r"(?P<background><!-- background -->\s*)?^ *```python\n(?P<code>.*?)^ *```$",
    re.MULTILINE | re.DOTALL,
)
LINK = re.compile(r"\]\((?!\w+:)([^)#\s]+)[^)]*\)")


def scripts_of(text):
    """The page's script and its background scripts. Each line keeps its number in the page."""
    script, background = "", []
    for block in BLOCK.finditer(text):
        line = text.count("\n", 0, block.start("code"))
        code = textwrap.dedent(block["code"])
        if block["background"]:
            background.append("\n" * line + code)
        else:
            script += "\n" * (line - script.count("\n")) + code
    return script, background


def run_examples(text, folder):
    script, background = scripts_of(text)
    with contextlib.ExitStack() as stack:
        helpers = []
        for number, code in enumerate(background):
            path = folder / f"background_{number}.py"
            path.write_text(code)
            helpers.append(
                stack.enter_context(subprocess.Popen([sys.executable, path], cwd=folder))
            )
            stack.callback(helpers[-1].kill)
        (folder / "page.py").write_text(script)
        run_python("page.py", cwd=folder)
        assert not any(helper.poll() for helper in helpers), "a background block failed"


@pytest.mark.parametrize(
    "page", [page for page in PAGES if BLOCK.search(page.read_text())], ids=lambda page: page.name
)
def test_examples_run(page, tmp_path):
    run_examples(page.read_text(), tmp_path)


def test_a_failing_example_is_reported_with_its_line(tmp_path):
    text = "# Title\n```python\nx = 1\n```\nText.\n```python\nassert x == 2\n```\n"
    with pytest.raises(AssertionError, match="line 7"):
        run_examples(text, tmp_path)


def test_links_lead_to_files():
    for page in PAGES:
        prose = re.sub(r"```.*?```|`[^`\n]*`", "", page.read_text(), flags=re.DOTALL)
        for target in LINK.findall(prose):
            assert (page.parent / target).exists(), f"{page.name} links to {target}"


def test_the_api_page_has_every_public_name():
    words = set(re.findall(r"\w+", (ROOT / "docs" / "api.md").read_text()))
    assert set(gradwire.__all__) <= words
