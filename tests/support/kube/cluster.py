"""Builds and starts the cluster, and ends all of it."""

import contextlib
import json
import os
import shutil
import subprocess
import tempfile
import time
from pathlib import Path

from tests.support.daemon import free_port
from tests.support.vm import disk
from tests.support.vm.machine import DIES_WITH_US, SECONDS, Machine

HERE = Path(__file__).parent
IMAGE = "localhost/gpumond:test"
NODE = "gpu01"
# The first service address is the one that qemu forwards, so no kube-proxy is needed.
SERVICES, API_ADDRESS = "10.0.2.128/25", "10.0.2.129"


@contextlib.contextmanager
def stage(name):
    start = time.monotonic()
    yield
    print(f"{name}: {time.monotonic() - start:.0f} s")


class Cluster:
    def __init__(self, folder, cache):
        self.folder, self._cache, self.node = folder, cache, Machine(folder)
        self._programs = cache / "kubernetes/bin"
        ports = set()
        while len(ports) < 4:
            ports.add(free_port())
        self._api_port, self._etcd_port, self._peer_port, self._kubelet_port = ports
        # A home of its own keeps the user's clusters, caches and plugins out.
        path = f"{self._programs}:{os.environ['PATH']}"
        self.env = {"PATH": path, "HOME": str(folder), "KUBECONFIG": str(folder / "admin.conf")}

    def attempt(self, *command, text=None):
        return subprocess.run(
            command, input=text, env=self.env, capture_output=True, text=True, timeout=2 * SECONDS
        )

    def run(self, *command, text=None):
        done = self.attempt(*command, text=text)
        assert done.returncode == 0, f"{command}\n{done.stdout}{done.stderr}"
        return done.stdout

    def kubectl(self, *arguments, text=None):
        return self.run("kubectl", *arguments, text=text)

    def get(self, *arguments):
        return json.loads(self.kubectl("get", "--output=json", *arguments))

    def until(self, condition):
        """Asks seldom, since the node needs the CPU."""
        deadline = time.monotonic() + SECONDS
        while not (result := condition()):
            assert time.monotonic() < deadline, f"not true within {SECONDS} s\n{self.logs()}"
            time.sleep(2)
        return result

    def logs(self):
        """Of every part, for a wait that has failed. The cluster is gone once it is reported."""
        asked = "get pods -A", "events -A", "logs --tail=30 -n monitoring daemonset/gpumond"
        answers = (self.attempt("kubectl", *what.split()) for what in asked)
        parts = [done.stdout + done.stderr for done in answers]
        for path in sorted(self.folder.glob("*.log")):
            parts.append(f"--- {path.name}\n{path.read_text(errors='replace')[-2000:]}")
        return "\n".join(parts)

    def make_keys(self):
        def key(name, subject, *options):
            command = "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -days 2"
            command += f" -subj {subject} -keyout {name}.key -out {name}.crt"
            disk.run(*command.split(), *options, cwd=self.folder, capture_output=True)

        signed = "-CA", "ca.crt", "-CAkey", "ca.key", "-addext", "basicConstraints=CA:FALSE"
        key("ca", "/CN=test")
        key("api", "/CN=api", *signed, "-addext", f"subjectAltName=IP:127.0.0.1,IP:{API_ADDRESS}")
        key("admin", "/O=system:masters/CN=admin", *signed)
        key("node", f"/O=system:nodes/CN=system:node:{NODE}", *signed)
        for name, address in ("admin", f"127.0.0.1:{self._api_port}"), ("node", API_ADDRESS):
            server = {"server": f"https://{address}", "certificate-authority": "ca.crt"}
            user = {"client-certificate": f"{name}.crt", "client-key": f"{name}.key"}
            config = {
                "clusters": [{"name": "test", "cluster": server}],
                "users": [{"name": name, "user": user}],
                "contexts": [{"name": "test", "context": {"cluster": "test", "user": name}}],
                "current-context": "test",
            }
            (self.folder / f"{name}.conf").write_text(json.dumps(config))

    def make_disk(self):
        tree = self.folder / "tree"
        disk.lay_out(tree, self._cache / "node", HERE / "root")
        shutil.copy(self._programs / "kubelet", tree / "usr/local/bin")
        shutil.copytree(self._cache / "images", tree / "root/images")
        apart = "unshare", "--mount", "--net", "--pid", "--fork", "--kill-child"
        disk.run(*apart, "chroot", tree, "import-images", env={"PATH": disk.SYSTEM_PATH})
        for name in "ca.crt", "node.crt", "node.key", "node.conf":
            shutil.copy(self.folder / name, tree / "etc/kubernetes")
        with (tree / "etc/kubernetes/kubelet.yaml").open("a") as config:
            config.write(f"port: {self._kubelet_port}\n")
        units = "node-network", "kubelet", "device-plugin"
        disk.run("systemctl", f"--root={tree}", "enable", *units)
        disk.run("mkfs.ext4", "-q", "-d", tree, self.folder / "disk.img", "4G")

    def start_control_plane(self, stack):
        def start(program, flags):
            log = stack.enter_context((self.folder / f"{program}.log").open("w"))
            command = [*DIES_WITH_US, program, *flags.split()]
            process = subprocess.Popen(
                command, cwd=self.folder, env=self.env, stdout=log, stderr=log
            )
            stack.enter_context(process)
            stack.callback(process.kill)
            return process

        def is_ready():
            for program, process in ("etcd", etcd), ("kube-apiserver", server):
                assert process.poll() is None, (self.folder / f"{program}.log").read_text()
            return self.attempt("kubectl", "get", "--raw=/readyz").returncode == 0

        url = f"http://127.0.0.1:{self._etcd_port}"
        etcd = start(
            "etcd",
            f"""--unsafe-no-fsync --listen-client-urls={url} --advertise-client-urls={url}
            --listen-peer-urls=http://127.0.0.1:{self._peer_port}""",
        )
        server = start(
            "kube-apiserver",
            f"""--bind-address=127.0.0.1 --secure-port={self._api_port} --etcd-servers={url}
            --service-cluster-ip-range={SERVICES} --advertise-address={API_ADDRESS}
            --feature-gates=SizeBasedListCostEstimate=false --endpoint-reconciler-type=none
            --authorization-mode=Node,RBAC --client-ca-file=ca.crt
            --tls-cert-file=api.crt --tls-private-key-file=api.key
            --kubelet-client-certificate=admin.crt --kubelet-client-key=admin.key
            --kubelet-preferred-address-types=ExternalIP --service-account-issuer=kubernetes
            --service-account-key-file=api.crt --service-account-signing-key-file=api.key""",
        )
        self.until(is_ready)
        both = "--kubeconfig=admin.conf --leader-elect=false --secure-port=0"
        start("kube-scheduler", both)
        start(
            "kube-controller-manager",
            f"""{both} --root-ca-file=ca.crt --node-monitor-grace-period=10m
            --flex-volume-plugin-dir={self.folder}/flex""",
        )
        self.kubectl("apply", "--filename", HERE / "node.yaml")

    def boot(self):
        port = self._kubelet_port
        self.node.boot(
            "net.ifnames=0",
            "user,model=virtio-net-pci,restrict=on,ipv6=off,"
            f"hostfwd=tcp:127.0.0.1:{port}-:{port},"
            f"guestfwd=tcp:{API_ADDRESS}:443-cmd:{HERE / 'relay'} {self._api_port}",
        )

    def offers_gpus(self):
        return self.get("node", NODE)["status"].get("allocatable", {}).get("nvidia.com/gpu") == "4"


@contextlib.contextmanager
def running():
    with contextlib.ExitStack() as stack:
        # Gigabytes, so they are not left for pytest to keep.
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        cache = os.environ.get("GPUMOND_TEST_CACHE")
        cache = Path(cache or stack.enter_context(tempfile.TemporaryDirectory())).absolute()
        with stage("fetch and build"):
            subprocess.run([HERE / "prepare", cache], check=True)
        cluster = Cluster(folder, cache)
        with stage("disk"):
            cluster.make_keys()
            cluster.make_disk()
        with stage("control plane"):
            cluster.start_control_plane(stack)
        stack.callback(cluster.node.power_off)
        with stage("boot"):
            cluster.boot()
        with stage("kubelet and GPUs"):
            try:
                cluster.until(cluster.offers_gpus)
            except AssertionError as error:
                raise AssertionError(cluster.node.run("journalctl --lines 100")) from error
        yield cluster
