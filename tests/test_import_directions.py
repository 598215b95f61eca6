"""Imports point one way, in C and in Python."""

import ast
import graphlib
import re
from pathlib import Path

ROOT = Path(__file__).parent.parent

# What each folder of csrc may include, beside itself.
BELOW = {
    "base": set(),
    "kernels": {"base"},
    "record": {"base"},
    "codecs": {"base", "kernels"},
    "link": {"base", "kernels"},
    "cuda": {"base", "kernels", "codecs"},
    "container": {"base", "kernels", "codecs"},
    "message": {"base", "kernels", "codecs", "container", "record"},
}
BELOW["binding"] = set(BELOW)

# The packages that are built on messages, from the lowest. The rest of gradwire imports none.
FEATURES = [
    "_link",
    "link",
    "stages",
    "checkpoints",
    "inspection",
    "description",
    "demo",
    "cli",
    "__main__",
]
# What each part of _link may import of the others.
LINK_BELOW = {
    "protocol": set(),
    "settings": set(),
    "history": set(),
    "arguments": set(),
    "tensors": set(),
    "transport": {"protocol", "settings"},
    "mailboxes": {"protocol", "transport"},
    "bodies": {"protocol", "settings", "history", "transport"},
    "links": {"protocol", "settings", "history", "transport", "mailboxes", "bodies"},
    "listening": {"settings", "transport", "links"},
}
LINK_BELOW["client"] = set(LINK_BELOW)
LINK_BELOW["server"] = set(LINK_BELOW)
# A stage can be a value in a message, and is imported when one arrives.
UPWARD = {("gradwire._objects.containers", "gradwire._stages")}


def test_c_includes_point_down():
    for path in (ROOT / "csrc").rglob("*.*"):
        folder, text = path.relative_to(ROOT / "csrc").parts[0], path.read_text()
        assert set(re.findall(r'#include "(\w+)/', text)) <= BELOW[folder] | {folder}, path
        assert folder == "binding" or "Python.h" not in text, path


def nodes_that_run(node):
    yield node
    for child in ast.iter_child_nodes(node):
        if not (isinstance(child, ast.If) and ast.unparse(child.test) == "TYPE_CHECKING"):
            yield from nodes_that_run(child)


def python_imports():
    """Pairs of gradwire's modules, with the imports inside functions too."""
    paths = {
        ".".join(path.relative_to(ROOT / "python").with_suffix("").parts): path
        for path in (ROOT / "python" / "gradwire").rglob("*.py")
    }
    paths = {name.removesuffix(".__init__"): path for name, path in paths.items()}
    pairs = set()
    for module, path in paths.items():
        for node in nodes_that_run(ast.parse(path.read_text())):
            if isinstance(node, ast.Import):
                pairs |= {(module, item.name) for item in node.names}
            elif isinstance(node, ast.ImportFrom):
                assert node.level == 0, f"{module} has a relative import"
                names = [f"{node.module}.{item.name}" for item in node.names]
                pairs |= {(module, name if name in paths else node.module) for name in names}
    pairs = {pair for pair in pairs if pair[1] in paths and pair[1] != "gradwire"}
    assert pairs > UPWARD
    return pairs - UPWARD


def test_python_imports_have_no_cycle():
    order = graphlib.TopologicalSorter()
    for importer, imported in python_imports():
        order.add(importer, imported)
    assert "gradwire._messages.public" in order.static_order()


def level(module):
    package = f"{module}.".split(".")[1]
    return FEATURES.index(package) if package in FEATURES else -1


def test_no_module_imports_a_feature_above_it():
    assert [pair for pair in python_imports() if level(pair[0]) < level(pair[1])] == []


def test_imports_inside_the_link_point_down():
    inside = [pair for pair in python_imports() if all("._link." in name for name in pair)]
    parts = {tuple(name.split(".")[2] for name in pair) for pair in inside}
    assert ("server", "protocol") in parts
    assert [(part, used) for part, used in parts if used not in {part, *LINK_BELOW[part]}] == []
