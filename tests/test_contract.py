"""Each name that C looks up is declared in the contract, and exists. mypy checks the types."""

import ast
import importlib
import io
import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from gradwire import _C, _contract
from gradwire._capture.lifter import lifter
from gradwire._capture.modules.module_trace import ModuleTrace
from gradwire._capture.recorder import recorder
from gradwire._capture.recorder.step_log import StepLog
from gradwire._format import signing
from gradwire._offload.proxy import WorkerProxy
from gradwire._remote_tensors.executor import OpExecutor
from gradwire._remote_tensors.sealed import SealedGradient
from gradwire._remote_tensors.tensor import RemoteTensor
from gradwire._replay.context import LoadContext
from gradwire._transport.streams import SocketStream, TlsStream

ROOT = Path(__file__).parent.parent
BINDING = ROOT / "csrc" / "binding"
HEADER = (BINDING / "python" / "contract.h").read_text().replace("\\\n", "")
MACROS = dict(re.findall(r"^#define GW_(\w+)(.*)", HEADER, re.MULTILINE))
CODE = " ".join("".join(map(Path.read_text, BINDING.rglob("*.c"))).split()).replace("( ", "(")


def listed(macro):
    return re.findall(r"X\((.*?)\)", MACROS[macro])


def module_in(macro):
    return importlib.import_module(MACROS[macro].strip(' "'))


def members_in_c():
    """The members that GW_MEMBER and the GW_INVOKE macros name, by protocol."""
    use = r"(?:GW_MEMBER\(|GW_INVOKE\w*\([^,]+, )([A-Z]\w+), (\w+)"
    members = {}
    for protocol, member in re.findall(use, CODE):
        members.setdefault(protocol, set()).add(member)
    return members


def declared(base):
    """The classes of the contract that have this base, each with the names in its body."""
    return {
        node.name: {
            item.name if isinstance(item, ast.FunctionDef) else item.target.id
            for item in node.body
            if not isinstance(item, ast.Expr)
        }
        for node in ast.parse(Path(_contract.__file__).read_text()).body
        if isinstance(node, ast.ClassDef) and base in map(ast.unparse, node.bases)
    }


def test_c_looks_up_no_name_outside_its_list():
    by_literal = re.compile(
        r'PyObject_(CallMethod|\w+AttrString)\([^;()]*(\([^;()]*\)[^;()]*)?"|ImportModule\("'
    )
    assert by_literal.search('PyObject_CallMethod((PyObject *)self, "name", NULL);')
    assert [path.name for path in BINDING.rglob("*.c") if by_literal.search(path.read_text())] == []


def test_c_uses_each_name_in_its_list():
    used = set().union(*members_in_c().values())
    unused = [name for name in listed("PROTOCOL_MEMBERS") if name not in used]
    assert unused + [name for name in listed("TUPLES") if f"PACK({name}," not in CODE] == []


def test_the_protocols_have_just_the_members_that_c_calls():
    assert members_in_c() == declared("Protocol")


def test_the_tuples_have_just_the_fields_that_c_uses():
    fields = {name: set(listed(f"FIELDS_{name}")) for name in listed("TUPLES")}
    assert fields.pop("Limits") <= set(_contract.Limits._fields)
    assert fields == declared("NamedTuple")


@pytest.mark.parametrize("protocol", members_in_c())
def test_each_member_exists(protocol):
    implementation = {
        "Closable": SocketStream,
        "DevicesModule": module_in("DEVICES_MODULE"),
        "LifterCallbacks": lifter._Callbacks,
        "LoadCallbacks": LoadContext,
        "ModuleTraceCallbacks": ModuleTrace,
        "HeldValue": SealedGradient,
        "ServedWeight": _contract.ServedWeight,
        "TableCallbacks": OpExecutor,
        "OpResolver": LoadContext,
        "PythonStream": TlsStream,
        "Readable": _C.Channel,
        "RecorderCallbacks": recorder.Recorder,
        "Seekable": io.BytesIO,
        "Signer": signing.signer("key"),
        "StepCallbacks": StepLog,
        "TensorProxy": WorkerProxy,
        "TensorOnServer": RemoteTensor,
        "Writable": _C.Channel,
        "ZstdModule": module_in("ZSTD_MODULE"),
    }[protocol]
    present = {*dir(implementation), *getattr(implementation, "__annotations__", ())}
    assert members_in_c()[protocol] <= present


@pytest.mark.parametrize(
    ("module", "names"),
    [("TORCH_MODULE", "TORCH_OBJECTS"), ("STORAGES_MODULE", "STORAGE_FUNCTIONS")],
)
def test_each_object_that_c_fetches_exists(module, names):
    assert set(listed(names)) <= set(dir(module_in(module)))


def test_each_name_of_torch_or_the_standard_library_exists():
    leaf = torch.ones(1, requires_grad=True)
    node = leaf.sin().grad_fn
    owners = [
        leaf,
        leaf.untyped_storage(),
        node,
        node._raw_saved_self,
        node.next_functions[0][0],
        torch.ops.aten.sin.default,
        _contract.Limits,
        io.RawIOBase,
        memoryview,
        slice,
    ]
    names = listed("FOREIGN_NAMES")
    assert [name for name in names if not any(hasattr(each, name) for each in owners)] == []


def test_the_stub_declares_just_what_the_extension_exports():
    stub = ast.parse((ROOT / "python" / "gradwire" / "_C.pyi").read_text())
    names = {
        node.target.id if isinstance(node, ast.AnnAssign) else node.name
        for node in stub.body
        if isinstance(node, ast.AnnAssign | ast.ClassDef | ast.FunctionDef)
    }
    assert names == {name for name in vars(_C) if not name.startswith("_")}


def test_a_plain_tuple_is_not_taken_for_a_named_one():
    with pytest.raises(TypeError, match="ProgramOp"):
        _C.Program(0, [("aten::ones", ([1],), {}, 1)], None, LoadContext())


def test_the_extension_imports_no_torch():
    program = "import sys, gradwire._C; sys.exit('torch' in sys.modules)"
    subprocess.run([sys.executable, "-c", program], check=True)
