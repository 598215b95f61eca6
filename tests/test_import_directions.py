"""Python's imports point one way, and only `_torch` touches torch's private names."""

import ast
import graphlib
import re
from pathlib import Path

import pytest
import torch

from support.processes import run_python

PACKAGE = Path(__file__).parent.parent / "python" / "gradwire"

# Each may import only those before it. The same holds inside the packages that have a list.
ORDER = {
    "gradwire": "errors limits _contract _C _torch _format _objects _replay _capture _messages "
    "_transport _links _sessions _remote_tensors _serving _offload "
    "_stages _checkpoints _describe _diff _plan _cli __main__ _pickled_names",
    "gradwire._capture": "node_table hooks modules recorder lifter",
}

PATHS = {
    ".".join(path.relative_to(PACKAGE.parent).with_suffix("").parts).removesuffix(".__init__"): path
    for path in PACKAGE.rglob("*.py")
}
TREES = {module: ast.parse(path.read_text()) for module, path in PATHS.items()}


def imports_of(module):
    """Also those inside functions, and those for the type checker."""
    for node in ast.walk(TREES[module]):
        if isinstance(node, ast.Import):
            yield from (item.name for item in node.names)
        elif isinstance(node, ast.ImportFrom):
            assert node.level == 0, f"{module} has a relative import"
            for name in (f"{node.module}.{item.name}" for item in node.names):
                yield name if name in PATHS or not name.startswith("gradwire.") else node.module


PAIRS = {
    (module, name)
    for module in PATHS.keys() - {"gradwire"}
    for name in imports_of(module)
    if name in PATHS
}


def test_no_module_imports_the_public_package():
    """It has every feature, so that would be a way around the order."""
    plain = [
        module
        for module, tree in TREES.items()
        for node in ast.walk(tree)
        if isinstance(node, ast.Import) and any(item.name == "gradwire" for item in node.names)
    ]
    assert [module for module in plain if not module.startswith("gradwire._cli")] == []


@pytest.mark.parametrize("package", ORDER)
def test_imports_point_down(package):
    order = ORDER[package].split()

    def level(module):
        return order.index(module.removeprefix(f"{package}.").partition(".")[0])

    inside = [pair for pair in PAIRS if all(name.startswith(f"{package}.") for name in pair)]
    assert len(inside) > 10
    assert [pair for pair in inside if level(pair[0]) < level(pair[1])] == []


def test_serving_and_offloading_do_not_import_each_other():
    packages = {tuple(name.split(".")[1] for name in pair) for pair in PAIRS if "." in pair[1]}
    assert ("_offload", "_remote_tensors") in packages
    assert not packages & {("_offload", "_serving"), ("_serving", "_offload")}


def test_imports_have_no_cycle():
    order = graphlib.TopologicalSorter()
    for importer, imported in PAIRS:
        if not importer.startswith(f"{imported}."):
            order.add(importer, imported)
    assert "gradwire._messages.public" in order.static_order()


def is_private(name):
    return re.match(r"_[A-Za-z]", name) is not None


def private_names_of(*objects):
    return {name for each in objects for name in dir(each) if is_private(name)}


LEAF = torch.ones(1, requires_grad=True)
# gradwire has subclasses of these, so there even `self._name` may be torch's.
INHERITED = private_names_of(LEAF, torch.nn.Sequential(), torch.autograd.Function)
THEIRS = INHERITED | private_names_of(
    LEAF.untyped_storage(),
    LEAF.exp().grad_fn,
    torch.optim.SGD([LEAF]),
    torch.ops.aten.add.Tensor,
    torch.autograd.function.BackwardCFunction,
) - {"_handle"}  # An overload has one, and so has a remote tensor.


def own_names():
    """What gradwire itself defines, what a named tuple has, and `os._exit`."""
    names = {"_asdict", "_fields", "_make", "_replace", "_exit"}
    for node in (node for tree in TREES.values() for node in ast.walk(tree)):
        if isinstance(node, ast.FunctionDef | ast.ClassDef):
            names.add(node.name)
        elif isinstance(getattr(node, "ctx", None), ast.Store):
            names.add(getattr(node, "id", None) or getattr(node, "attr", None))
    return names


def private_uses(module, ours):
    yield from (name for name in imports_of(module) if re.match(r"torch\b.*\._", name))
    for node in ast.walk(TREES[module]):
        if isinstance(node, ast.Attribute) and is_private(node.attr):
            owner = ast.unparse(node.value)
            is_theirs = node.attr in (INHERITED if owner == "self" else THEIRS)
            is_unknown = node.attr not in ours and not module.endswith(".keras")
            # An op is called what a message calls it, with or without an underscore.
            if not owner.endswith("aten") and (
                is_theirs or is_unknown or owner.startswith("torch")
            ):
                yield ast.unparse(node)
        elif isinstance(node, ast.ClassDef):
            yield from INHERITED.intersection(getattr(each, "name", "") for each in node.body)
        elif isinstance(node, ast.Call) and ast.unparse(node.func).endswith("attr"):
            yield from THEIRS.intersection(getattr(each, "value", "") for each in node.args[1:2])


def test_only_one_package_touches_torch_s_private_names():
    ours = own_names()
    uses = {module: sorted(private_uses(module, ours)) for module in TREES}
    assert "tensor._version" in uses["gradwire._torch.tensors"]
    outside = {module: found for module, found in uses.items() if "._torch" not in module}
    assert {module: found for module, found in outside.items() if found} == {}


ROUND_TRIP = """
import sys, torch
{before}
import gradwire as gw
assert gw.loads(gw.dumps({{"x": torch.ones(1)}}))["x"].item() == 1
{after}
"""


def test_a_plain_round_trip_loads_no_feature():
    loaded = run_python("-c", ROUND_TRIP.format(before="", after="print(*sys.modules)")).stdout
    assert "gradwire._messages.encoding" in loaded.split()
    assert (
        re.findall(r"gradwire\._(?:capture|transport|stages|checkpoints|describe)\S*", loaded) == []
    )


def test_a_private_name_that_torch_drops_fails_only_its_feature():
    before = "del torch._C._autograd._get_creation_meta, torch._C._get_graph_exec_group"
    after = "x = torch.ones(2, requires_grad=True) * 2; gw.dumps([x, x[:1]], graph=False)"
    done = run_python("-c", ROUND_TRIP.format(before=before, after=after), check=False)
    assert "_get_creation_meta is missing, which gradwire needs for views" in done.stderr
