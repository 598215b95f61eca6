"""Run a recorded step again, and print its findings, such as the first NaN.

A record is a program, so replay only files from a sender that you trust. If GRADWIRE_KEY is set,
the file must be signed with it, and the output is signed too.
"""

import argparse

import gradwire as gw
from gradwire._cli.diff import RECORD_HELP, add_allow
from gradwire._cli.reading import key_from_environment, refuse_overwriting, source_of, user_path
from gradwire._format import files
from gradwire._format.inspection.text import count_text, printable

_DTYPES = "float64", "float32", "bfloat16", "float16"


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("file", type=files.expand, help=RECORD_HELP)
    parser.add_argument("--device", help="where to run (default: where it was recorded)")
    parser.add_argument("--dtype", choices=_DTYPES, help="replaces every floating-point type")
    parser.add_argument("-o", "--output", type=user_path, help="save the replay, with its values")
    add_allow(parser)


def run(arguments: argparse.Namespace) -> int:
    refuse_overwriting(arguments, arguments.output, [arguments.file])
    import torch

    key, source = key_from_environment(), source_of(arguments.file)
    dtype = arguments.dtype and getattr(torch, arguments.dtype)
    record = gw.replay(source, device=arguments.device, dtype=dtype, allow=arguments.allow, key=key)
    if arguments.output is not None:
        gw.save(record, arguments.output, key=key)
    findings = gw.describe(record).findings
    ops = count_text(len(record._to_step().ops), "op")
    print(f"Replayed {ops}.{'' if findings else ' No findings.'}")
    for finding in findings:
        print(printable(finding.text))
    return 0
