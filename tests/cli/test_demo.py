"""`gradwire demo`."""

import re

import torch

import gradwire as gw
from gradwire._cli import main
from gradwire._cli.demo import sender
from support.processes import run_python


def test_the_demo_fails_on_one_wrong_bit(monkeypatch, capsys):
    run_receiver = sender._run_receiver

    def spoil_the_second_reply(messages):
        run_receiver(messages)
        path = messages[1].with_suffix(".reply")
        reply = gw.load(path)
        reply["gradients"]["0.0.bias"].view(torch.int32)[0] ^= 1
        gw.save(reply, path)

    monkeypatch.setattr(sender, "_run_receiver", spoil_the_second_reply)
    assert main(["demo", "--batch", "1"]) == 1
    assert "DIFFERENT from those of one process: 0.0.bias\n" in capsys.readouterr().out


def test_the_demo_succeeds(tmp_path):
    output = run_python("-m", "gradwire", "demo", "--batch", 1, cwd=tmp_path).stdout
    assert len(re.findall(r"message size +[\d.]+ MiB", output)) == 2
    assert len(re.findall(r"received grad_fn +MulBackward0", output)) == 2
    assert output.count("all 10 are bit-equal") == 2
