"""A real sshd on loopback, with keys of its own. `.ci/run` installs it."""

import contextlib
import os
import shlex
import shutil
import socket
import subprocess
import tempfile
from pathlib import Path

import psutil

import gradwire
from support.links import eventually

SSHD = "/usr/sbin/sshd"


class Sshd:
    """The `ssh` in `programs` knows it as the host `box`, and as `locked` with a wrong key."""

    def __init__(self, folder):
        self.folder, self.programs = folder, folder / "bin"
        for key in ("host", "user", "wrong"):
            subprocess.run(
                ["ssh-keygen", "-qN", "", "-t", "ed25519", "-f", folder / key], check=True
            )
        with socket.create_server(("127.0.0.1", 0)) as probe:
            self.port = probe.getsockname()[1]
        library = Path(gradwire.__file__).parents[1]
        (folder / "sshd_config").write_text(
            f"ListenAddress 127.0.0.1:{self.port}\nHostKey {folder}/host\nPidFile none\n"
            f"AuthorizedKeysFile {folder}/user.pub\nStrictModes no\nPasswordAuthentication no\n"
            f'SetEnv "PYTHONPATH={library}" TMPDIR={folder} OMP_NUM_THREADS=1\n'
        )
        (folder / "known").write_text(f"box {(folder / 'host.pub').read_text()}")
        (folder / "ssh_config").write_text(
            f"Host locked\nIdentityFile {folder}/wrong\n"
            f"Host !locked *\nIdentityFile {folder}/user\n"
            f"Host *\nHostName 127.0.0.1\nPort {self.port}\nHostKeyAlias box\nIdentitiesOnly yes\n"
            f"UserKnownHostsFile {folder}/known\nIdentityAgent none\n"
        )
        self.programs.mkdir()
        command = shlex.join([shutil.which("ssh"), "-F", str(folder / "ssh_config")])
        (self.programs / "ssh").write_text(f'#!/bin/sh\nexec {command} "$@"\n')
        (self.programs / "ssh").chmod(0o755)

    def is_listening(self):
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", self.port)) == 0

    def clients(self):
        """This process's ssh commands."""
        return [each for each in psutil.Process().children() if each.name() == "ssh"]

    def started(self):
        """What its logins have started. They have its folder as their TMPDIR."""
        found = []
        for process in psutil.process_iter():
            with contextlib.suppress(psutil.Error):
                if process.environ().get("TMPDIR") == str(self.folder):
                    found.append(process)
        return found


@contextlib.contextmanager
def running_sshd():
    if os.geteuid() == 0:
        os.makedirs("/run/sshd", exist_ok=True)  # sshd drops its privileges in there.
    with tempfile.TemporaryDirectory(dir="/tmp") as folder:
        sshd = Sshd(Path(folder))
        command = [SSHD, "-D", "-E", f"{folder}/log", "-f", f"{folder}/sshd_config"]
        with subprocess.Popen(command) as process:
            try:
                eventually(sshd.is_listening)
                yield sshd
            finally:
                process.terminate()
                for each in sshd.started():
                    with contextlib.suppress(psutil.NoSuchProcess):
                        each.kill()
