"""Driver for the Raspberry Pi firmware's HMAC service, through the `rpi-fw-crypto` command.

The firmware computes HMAC-SHA256 under a key in the board's one-time programmable (OTP) memory.
"""

import hmac
import re
import subprocess

from edge.errors import HardwareError

_COMMAND = "rpi-fw-crypto"
# The slot of the device-unique key. Raspberry Pi Connect uses it too.
_KEY_ID = "1"
_TIMEOUT_SECONDS = 10
# The command's exit code is 256 minus the firmware's status.
_EXIT_KEY_LOCKED, _EXIT_KEY_NOT_SET = 256 - 4, 256 - 6
_BLANK_OTP_KEY = bytes(32)


class BlankOtpKeyError(HardwareError):
    """The board's OTP key has not been written."""

    def __init__(self) -> None:
        super().__init__(
            f"this board's OTP key {_KEY_ID} is blank",
            hint="run `lmic-edge calibrate-psf` at a terminal, which offers to write it",
        )


def compute_board_hmac(message: bytes) -> bytes:
    """Return the 32-byte HMAC of `message` (at most 2,048 bytes) under the board's OTP key."""
    # Both directions use pipes, so that the result is never stored in a file.
    output = _run_command("hmac", "--in", "/dev/stdin", "--outform", "hex", stdin=message)
    if not re.fullmatch(b"[0-9a-f]{64}", output):
        raise HardwareError(
            f"{_COMMAND} returned {len(output)} bytes that are not 64 hexadecimal digits",
            hint="run `sudo apt install --reinstall rpifwcrypto`",
        )
    digest = bytes.fromhex(output.decode())
    # Anyone can compute an HMAC under the blank key, so it must never protect the state.
    if digest == hmac.digest(_BLANK_OTP_KEY, message, "sha256"):
        raise BlankOtpKeyError
    return digest


def write_otp_key() -> None:
    """Fill the blank OTP slot with a random key. This is irreversible: ask the owner first."""
    _run_command("genkey", "--alg", "ec")


def _run_command(operation: str, *options: str, stdin: bytes = b"") -> bytes:
    command = [_COMMAND, operation, "--key-id", _KEY_ID, *options]
    try:
        result = subprocess.run(command, input=stdin, capture_output=True, timeout=_TIMEOUT_SECONDS)
    except (OSError, subprocess.TimeoutExpired) as error:
        cause = error.strerror if isinstance(error, OSError) else f"{_TIMEOUT_SECONDS} s timeout"
        raise HardwareError(
            f"cannot run {_COMMAND}: {cause}",
            hint="on a Raspberry Pi, run `sudo apt install rpifwcrypto`, and reboot",
        ) from error
    if result.returncode == 0:
        return result.stdout
    if result.returncode == _EXIT_KEY_NOT_SET:
        raise BlankOtpKeyError
    cause = result.stderr.decode(errors="replace").strip().partition("\n")[0]
    raise HardwareError(
        f"`{_COMMAND} {operation}` failed with exit code {result.returncode}: {cause}",
        hint="remove what locks the OTP key (config.txt or `set-key-status`), and reboot"
        if result.returncode == _EXIT_KEY_LOCKED
        else "check that the group video can read /dev/vcio_crypto or /dev/vcio, and update the "
        "firmware with `sudo apt full-upgrade`",
    )
