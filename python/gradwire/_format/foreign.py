"""How files of weights are named, in gradwire's format and in others. This needs no torch."""

from pathlib import Path

SUFFIXES = {
    ".gw": "gradwire",
    ".safetensors": "safetensors",
    ".pt": "torch",
    ".pth": "torch",
    ".bin": "torch",
    ".ckpt": "torch",
    ".pt.tar": "torch",
    ".pth.tar": "torch",
    ".ckpt.tar": "torch",
}


def format_by_suffix(path: Path) -> str | None:
    name = path.name.lower()
    return next((kind for suffix, kind in SUFFIXES.items() if name.endswith(suffix)), None)
