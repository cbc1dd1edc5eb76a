"""Boots the disk under software emulation, and runs scripts in it."""

import base64
import select
import subprocess
import time

QEMU = "qemu-system-x86_64"
DIES_WITH_US = "setpriv", "--pdeathsig", "KILL"  # even if the tests are killed
SECONDS = 300  # for anything; emulation on a busy machine is very slow


class Machine:
    def __init__(self, folder):
        self._folder, self._qemu = folder, None

    def boot(self, kernel_arguments="", network="none"):
        [kernel] = self._folder.glob("tree/boot/vmlinuz-*")
        [initrd] = self._folder.glob("tree/boot/initrd.img-*")
        command = [
            *DIES_WITH_US,
            *(QEMU, "-accel", "tcg,thread=multi", "-smp", "2", "-m", "2048", "-no-reboot"),
            *("-nic", network, "-display", "none", "-monitor", "none"),
            *("-kernel", kernel, "-initrd", initrd, "-serial", "file:console.log"),
            *(
                "-append",
                f"root=/dev/vda rw console=ttyS0 quiet mitigations=off {kernel_arguments}",
            ),
            *("-drive", "file=disk.img,format=raw,if=virtio,cache=unsafe"),
            *("-device", "virtio-rng-pci", "-device", "virtio-serial"),
            *("-chardev", "stdio,id=agent", "-device", "virtserialport,chardev=agent,name=agent"),
        ]
        pipe = subprocess.PIPE
        self._qemu = subprocess.Popen(command, cwd=self._folder, stdin=pipe, stdout=pipe)
        self._answer()

    def power_off(self):
        if self._qemu:
            with self._qemu as qemu:
                qemu.kill()
            self._qemu = None

    def attempt(self, script):
        """Runs it as root under `bash -e`. Returns its exit status and all its output."""
        self._qemu.stdin.write(b"%d %s\n" % (SECONDS, base64.b64encode(script.encode())))
        self._qemu.stdin.flush()
        return self._answer()

    def run(self, script):
        status, output = self.attempt(script)
        assert status == 0, f"{script}\nexit {status}: {output}"
        return output

    def wait(self, script):
        """Repeats it until it succeeds."""
        deadline = time.monotonic() + SECONDS
        while (answer := self.attempt(script))[0]:
            assert time.monotonic() < deadline, f"{script}\nexit {answer[0]}: {answer[1]}"
            time.sleep(1)
        return answer[1]

    def _answer(self):
        ready = select.select([self._qemu.stdout], [], [], SECONDS + 30)[0]
        line = self._qemu.stdout.readline() if ready else b""
        assert line, f"no answer; the console:\n{(self._folder / 'console.log').read_text()}"
        status, _, output = line.partition(b" ")
        return int(status), base64.b64decode(output).decode(errors="replace").strip()
