"""A recorder behind a real sshd on the loopback interface, and a proxy that can drop its link."""

import os
import shlex
import socket
import subprocess
import threading
from contextlib import suppress
from pathlib import Path

import pytest

import edge
from tests.support.device import CLI_COMMAND, run_cli_json

LOOPBACK = "127.0.0.1"


class SshRecorder:
    """Every host name reaches this recorder, because `ssh` is given its own configuration.

    Each item of `byte_limits` drops one connection after the server has sent that many bytes.
    """

    def __init__(self, directory, port):
        self.home, self.state = directory / "home", directory / "state"
        self.keys, self.recordings = self.home / "keys", self.state / "recordings"
        self.destination = directory / "copy"
        self.byte_limits, self.connection_count = iter(()), 0
        self.remote_command_path = directory / "remote/lmic-edge"
        self.local_search_path = f"{directory}/local{os.pathsep}{os.environ['PATH']}"
        self._directory = directory
        for path in self.keys, self.recordings:
            path.mkdir(parents=True)
        for name in "host_key", "user_key":
            keygen = ["ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-f", directory / name]
            subprocess.run(keygen, check=True)
        (directory / "known_hosts").write_text(f"* {(directory / 'host_key.pub').read_text()}")
        (directory / "sshd_config").write_text(
            f"""HostKey {directory}/host_key
            AuthorizedKeysFile {directory}/user_key.pub
            AuthenticationMethods publickey
            StrictModes no
            SetEnv HOME={self.home} LMIC_HOME={self.state} PATH={directory}/remote:/usr/bin:/bin"""
        )
        (directory / "ssh_config").write_text(
            f"""HostName {LOOPBACK}
            Port {port}
            IdentityFile {directory}/user_key
            IdentityAgent none
            UserKnownHostsFile {directory}/known_hosts
            KexAlgorithms curve25519-sha256
            BatchMode yes"""
        )
        project_root = shlex.quote(str(Path(edge.__file__).parents[1]))
        write_script(
            self.remote_command_path,
            f'PYTHONPATH={project_root} exec {shlex.join(CLI_COMMAND)} "$@"',
        )
        write_script(directory / "local/ssh", f'exec /usr/bin/ssh -F {directory}/ssh_config "$@"')

    def run_sync(self, *options, host="recorder", expected_exit_code=0):
        environment = {"PATH": self.local_search_path}
        arguments = ["sync", host, self.destination, *options]
        return run_cli_json(*arguments, env=environment, expected_exit_code=expected_exit_code)

    def serve_connections(self, listener):
        """Run an sshd for each connection, as inetd does, until `listener` is shut down."""
        with suppress(OSError):
            while True:
                with listener.accept()[0] as client:
                    self.connection_count += 1
                    self._serve_connection(client, next(self.byte_limits, None))

    def _serve_connection(self, client, byte_limit):
        command = ["/usr/sbin/sshd", "-i", "-e", "-f", self._directory / "sshd_config"]
        proxy_end, server_end = socket.socketpair()
        with proxy_end, subprocess.Popen(command, stdin=server_end, stdout=server_end):
            server_end.close()
            upstream = threading.Thread(target=_forward_bytes, args=(client, proxy_end, None))
            upstream.start()
            _forward_bytes(proxy_end, client, byte_limit)
            upstream.join()


def _forward_bytes(source, target, byte_limit):
    with suppress(OSError):
        byte_count = 0
        while (byte_limit is None or byte_count < byte_limit) and (data := source.recv(1 << 16)):
            target.sendall(data)
            byte_count += len(data)
    for connection in source, target:
        with suppress(OSError):
            connection.shutdown(socket.SHUT_RDWR)


def write_script(path, text):
    path.parent.mkdir(exist_ok=True)
    path.write_text(f"#!/bin/sh\n{text}\n")
    path.chmod(0o755)


@pytest.fixture
def recorder(tmp_path):
    if os.geteuid() == 0:
        # As root, sshd needs this directory, which its systemd unit would create.
        Path("/run/sshd").mkdir(exist_ok=True)
    with socket.create_server((LOOPBACK, 0)) as listener:
        ssh_recorder = SshRecorder(tmp_path, listener.getsockname()[1])
        thread = threading.Thread(target=ssh_recorder.serve_connections, args=(listener,))
        thread.start()
        yield ssh_recorder
        listener.shutdown(socket.SHUT_RDWR)
        thread.join()
