"""Which interpreter a child runs, and what it inherits."""

import os
import shutil
import site
import sys
import tempfile

from gradwire.errors import LinkError

Python = str | os.PathLike[str] | None

# These say where the caller's libraries are.
_CALLERS_OWN = (
    "PYTHONPATH",
    "PYTHONHOME",
    "PYTHONPLATLIBDIR",
    "PYTHONEXECUTABLE",
    "__PYVENV_LAUNCHER__",
    "VIRTUAL_ENV",
    "CONDA_PREFIX",
)


def folder_for_sockets() -> str:
    """A temporary folder with a short path, since a Unix socket's path has about 100 bytes."""
    folder = tempfile.gettempdir()
    return folder if len(os.fsencode(folder)) <= 50 else "/tmp"


def find_interpreter(python: Python) -> str:
    """Links are not followed, since a virtual environment's Python is one."""
    if python is None:
        return sys.executable
    path = os.path.expanduser(python)
    if os.path.isdir(path):
        path = os.path.join(path, "bin", "python")
    if (found := shutil.which(path)) is None:
        raise LinkError(f"python= takes an interpreter or an environment, and {path} cannot be run")
    return os.path.abspath(found)


def variables_for(interpreter: str) -> dict[str, str]:
    if _is_this_one(interpreter):
        path = os.pathsep.join(os.path.abspath(each) for each in map(str, sys.path))
        return os.environ | {"PYTHONPATH": path}
    variables = {name: value for name, value in os.environ.items() if name not in _CALLERS_OWN}
    # As activating the environment would, for the programs that the child runs.
    variables["PATH"] = os.pathsep.join([os.path.dirname(interpreter), *os.get_exec_path()])
    for name in variables.keys() & {"LD_LIBRARY_PATH", "DYLD_LIBRARY_PATH"}:
        folders = variables[name].split(os.pathsep)
        variables[name] = os.pathsep.join(each for each in folders if not _is_callers(each))
    return variables


def _is_this_one(interpreter: str) -> bool:
    folders = map(os.path.dirname, (interpreter, sys.executable))
    return os.path.samefile(*folders) and os.path.samefile(interpreter, sys.executable)


def _is_callers(folder: str) -> bool:
    """A system's Python has a prefix such as /usr, under which are everybody's libraries."""
    is_own = sys.prefix != sys.base_prefix or os.path.isdir(f"{sys.prefix}/conda-meta")
    roots = [sys.prefix] if is_own else [*site.getsitepackages(), site.getusersitepackages()]
    return any(f"{folder}/".startswith(f"{root}/") for root in roots)
