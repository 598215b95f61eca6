"""The files of a checkpoint's folder. docs/format.md has their contents."""

import os
import re

FORMAT = "gradwire.checkpoint_folder"
VERSION = 1
MANIFEST = "checkpoint.gw"
SAVE_NAME = re.compile(r"save-[0-9a-f]{16}")


def new_save_name() -> str:
    return f"save-{os.urandom(8).hex()}"


def files_of(folder: str, save: str, rank: int) -> tuple[str, str]:
    """A rank's description of its run, and the pieces of tensors that it has written."""
    return os.path.join(folder, save, f"rank-{rank}.gw"), os.path.join(
        folder, save, f"data-{rank}.gw"
    )
