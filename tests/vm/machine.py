"""A QEMU machine with no network, and a root shell on it."""

import base64
import subprocess
import threading

# The timeout for one command, in the host's time.
_TIMEOUT_SECONDS = 900
# Self-tests take most of a boot, and code at random addresses must be translated again and again.
_FAST_BOOT_OPTIONS = "cryptomgr.notests nokaslr norandmaps mitigations=off init_on_alloc=0"


class Machine:
    def __init__(self, disks, image_name, bench_disk, directory):
        self._disks, self._bench_disk, self._directory = disks, bench_disk, directory
        self._disk, self._qemu = directory / "card.img", None
        subprocess.run(["cp", "--sparse=always", disks / image_name, self._disk], check=True)

    def power_on(self):
        options = {
            "-accel": "tcg",
            # QEMU 7.2 misreads some of AVX2's gathers, which crashes Mesa. This one has only AVX.
            "-cpu": "IvyBridge,check=off",
            "-smp": "1",
            "-m": "2G",
            # The machine's clock counts instructions, one a nanosecond, so that neither emulation
            # nor the host's load makes it miss real time.
            "-icount": "shift=0",
            "-nic": "none",
            "-display": "none",
            "-kernel": self._disks / "vmlinuz",
            "-initrd": self._disks / "initrd.img",
            "-append": f"root=/dev/vda rw console=ttyS0 quiet {_FAST_BOOT_OPTIONS}",
            "-serial": f"file:{self._directory / 'console.log'}",
            "-chardev": "stdio,id=agent,signal=off",
        }
        command = ["qemu-system-x86_64", "-nodefaults", "-no-reboot"]
        command += [word for option in options.items() for word in option]
        for drive in (f"{self._disk},cache=unsafe", f"{self._bench_disk},readonly=on"):
            command += ["-drive", f"if=virtio,format=raw,file={drive}"]
        for device in (
            "virtio-gpu-pci,xres=640,yres=480",
            "virtio-rng-pci",
            "virtio-serial-pci",
            "virtserialport,chardev=agent,name=agent",
        ):
            command += ["-device", device]
        self._qemu = subprocess.Popen(
            command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True, errors="replace"
        )
        self._read_until("@ready")

    def run_script(self, script):
        """Run a shell script as root, stop at its first failure, and return its output."""
        self._send_script(script)
        output, exit_code = self._read_until("@done")
        if exit_code != "0":
            self._send_script("journalctl -b --no-pager -o short-monotonic | tail -n 60")
            raise AssertionError(f"{script}\n{output}\n{self._read_until('@done')[0]}")
        return output.strip()

    def read_file(self, path):
        return base64.b64decode(self.run_script(f"base64 {path}"))

    def cut_power_during(self, script):
        """Cut the power when `script` prints `@cut`, and return all of its output."""
        self._send_script(script)
        before = self._read_until("@cut")[0]
        return before + self.cut_power()

    def cut_power(self):
        """Kill QEMU, which loses what the kernel has not written. Return the unread output."""
        qemu, self._qemu = self._qemu, None
        if qemu is None:
            return ""
        with qemu:
            qemu.kill()
            return qemu.stdout.read()

    def shut_down(self):
        self._send_script("systemctl poweroff")
        self._qemu.wait(_TIMEOUT_SECONDS)
        self.cut_power()

    def _send_script(self, script):
        script = f". /srv/bench/python/actions.sh\n{script}"
        print(base64.b64encode(script.encode()).decode(), file=self._qemu.stdin, flush=True)

    def _read_until(self, marker):
        """Return the output before the line that starts with `marker`, and that line's rest."""
        lines, timer = [], threading.Timer(_TIMEOUT_SECONDS, self._qemu.kill)
        timer.start()
        try:
            for line in self._qemu.stdout:
                if line.startswith(marker):
                    return "".join(lines), line.removeprefix(marker).strip()
                if line.startswith("@done"):
                    break
                lines.append(line)
        finally:
            timer.cancel()
        console = (self._directory / "console.log").read_text(errors="replace")[-3000:]
        raise AssertionError(f"no {marker} from the machine:\n{''.join(lines)}\n{console}")
