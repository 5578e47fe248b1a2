"""The files from which the cluster starts: certificates, the daemons' settings and an image."""

import hashlib
import io
import json
import resource
import subprocess
import tarfile

CONTROL_PLANE = "10.99.0.1"
IMAGE = "localhost/tests:1"
CNI_PLUGINS = "/usr/lib/cni"
BUSYBOX = "/bin/busybox"

_CONTAINERD = """\
version = 2
disabled_plugins = ["io.containerd.internal.v1.opt", "io.containerd.snapshotter.v1.aufs"]

[plugins."io.containerd.grpc.v1.cri"]
sandbox_image = "{image}"
restrict_oom_score_adj = true  # Lowering it needs a capability that a container may lack.
disable_apparmor = true
cni = {{ bin_dir = "{plugins}", conf_dir = "{directory}/cni" }}
registry.config_path = "{directory}/registries"
"""


def write_certificates(directory):
    def issue(name, subject, *options):
        key = ["-newkey", "ec", "-pkeyopt", "ec_paramgen_curve:P-256", "-noenc"]
        files = ["-keyout", f"{name}.key", "-out", f"{name}.crt"]
        argv = ["openssl", "req", "-x509", "-days", "2", "-subj", subject, *key, *files, *options]
        subprocess.run(argv, cwd=directory, check=True, capture_output=True)

    issue("ca", "/CN=tests", "-addext", "keyUsage=keyCertSign")
    signed = ["-CA", "ca.crt", "-CAkey", "ca.key", "-addext", "basicConstraints=CA:FALSE"]
    issue("api", "/CN=api", *signed, "-addext", f"subjectAltName=IP:{CONTROL_PLANE},IP:127.0.0.1")
    issue("admin", "/O=system:masters/CN=admin", *signed)


def kubeconfig(server, authority, user, **context):
    cluster = {"server": f"https://{server}", "certificate-authority": str(authority)}
    return {
        "apiVersion": "v1",
        "kind": "Config",
        "current-context": "tests",
        "clusters": [{"name": "tests", "cluster": cluster}],
        "users": [{"name": "tests", "user": user}],
        "contexts": [{"name": "tests", "context": {"cluster": "tests", "user": "tests"} | context}],
    }


def write_control_plane(directory):
    admin = {"client-certificate": "admin.crt", "client-key": "admin.key"}
    storage = {"filesystem": {"rootdirectory": "registry"}}
    files = {
        "admin.json": kubeconfig(f"{CONTROL_PLANE}:6443", "ca.crt", admin),
        "registry.json": {"version": "0.1", "storage": storage, "http": {"addr": ":5000"}},
    }
    for name, content in files.items():
        (directory / name).write_text(json.dumps(content))


def write_node(directory, number, registry):
    """`registry` is the address by which this machine knows the registry, as images name it."""
    (directory / "cni").mkdir(parents=True)
    (hosts := directory / "registries" / registry).mkdir(parents=True)
    (hosts / "hosts.toml").write_text(f'server = "http://{CONTROL_PLANE}:5000"\n[host]\n')
    text = _CONTAINERD.format(image=IMAGE, plugins=CNI_PLUGINS, directory=directory)
    (directory / "containerd.toml").write_text(text)
    ipam = {"type": "host-local", "subnet": f"10.244.{number}.0/24"}
    bridge = {"type": "bridge", "isDefaultGateway": True, "ipam": ipam}
    network = {"cniVersion": "0.4.0", "name": "pods", "plugins": [bridge]}
    (directory / "cni/pods.conflist").write_text(json.dumps(network))
    signals = ("memory.available", "nodefs.available", "nodefs.inodesFree", "imagefs.available")
    kubelet = {
        "apiVersion": "kubelet.config.k8s.io/v1beta1",
        "kind": "KubeletConfiguration",
        "authentication": {"x509": {"clientCAFile": str(directory.parent / "ca.crt")}},
        "containerRuntimeEndpoint": "unix:///run/containerd/containerd.sock",
        "evictionHard": dict.fromkeys(signals, "0%"),
        "imageGCHighThresholdPercent": 100,
        "failSwapOn": False,
        "makeIPTablesUtilChains": False,
        "maxOpenFiles": resource.getrlimit(resource.RLIMIT_NOFILE)[1],
        "oomScoreAdj": 0,
        "resolvConf": "",
        "volumePluginDir": "/var/lib/kubelet/flex",
    }
    (directory / "kubelet.json").write_text(json.dumps(kubelet))


def write_image(file, programs):
    """Writes an image of 2 MB, as `docker save` would. `programs` comes first on its PATH.

    It has BusyBox. With this machine's /usr as a volume, it has all that this machine has.
    """
    applets = subprocess.check_output([BUSYBOX, "--list"], text=True).split()
    links = {f"busybox/{name}": "busybox" for name in applets if name != "busybox"}
    links |= {name: f"usr/{name}" for name in ("bin", "sbin", "lib", "lib64")}
    layer = io.BytesIO()
    with tarfile.open(fileobj=layer, mode="w", dereference=True) as tar:
        for name, mode in {"busybox": 0o755, "etc": 0o755, "usr": 0o755, "tmp": 0o1777}.items():
            tar.addfile(_member(name, type=tarfile.DIRTYPE, mode=mode))
        tar.add(BUSYBOX, "busybox/busybox")
        for name, target in links.items():
            tar.addfile(_member(name, type=tarfile.SYMTYPE, linkname=target))
    digest = f"sha256:{hashlib.sha256(layer.getvalue()).hexdigest()}"
    architecture = subprocess.check_output(["dpkg", "--print-architecture"], text=True).strip()
    config = {
        "architecture": architecture,
        "os": "linux",
        "config": {"Env": [f"PATH={programs}:/usr/bin:/busybox"], "Cmd": ["sleep", "1000d"]},
        "rootfs": {"type": "layers", "diff_ids": [digest]},
    }
    listing = [{"Config": "config.json", "RepoTags": [IMAGE], "Layers": ["layer.tar"]}]
    files = {"config.json": config, "manifest.json": listing}
    contents = {name: json.dumps(it).encode() for name, it in files.items()}
    with tarfile.open(file, "w") as tar:
        for name, content in (contents | {"layer.tar": layer.getvalue()}).items():
            tar.addfile(_member(name, size=len(content)), io.BytesIO(content))


def _member(name, **fields):
    member = tarfile.TarInfo(name)
    for field, value in fields.items():
        setattr(member, field, value)
    return member
