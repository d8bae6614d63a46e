"""Kubernetes' own API server, controllers and scheduler, on loopback."""

import http.client
import json
import os
import secrets
import ssl
import subprocess
import threading
from pathlib import Path
from typing import Any

from containers import GATEWAY, PATIENCE, check, eventually, run

Object = dict[str, Any]
PORT = 6443
SERVICES = "198.51.100.0/24"
NODES = ("node-1", "node-2", "node-3", "node-4")


def certify(directory: Path, name: str, *options: str | Path) -> None:
    """Makes NAME.key and NAME.crt."""
    run(
        *("openssl", "req", "-x509", "-nodes", "-subj", f"/CN={name}", "-newkey", "ec"),
        *("-pkeyopt", "ec_paramgen_curve:P-256", *options),
        *("-keyout", directory / f"{name}.key", "-out", directory / f"{name}.crt"),
    )


class ControlPlane:
    def __init__(self, directory: Path) -> None:
        directory.mkdir()
        self.directory = directory
        self._token = secrets.token_hex()
        certify(directory, "api", "-addext", "subjectAltName=IP:127.0.0.1")
        self._tls = ssl.create_default_context(cafile=directory / "api.crt")
        (directory / "tokens").write_text(f"{self._token},admin,admin,system:masters\n")
        run("ip", "route", "add", "local", SERVICES, "dev", "lo")
        self._start("etcd", "--data-dir=etcd")
        self._start(
            "kube-apiserver",
            "--etcd-servers=http://127.0.0.1:2379",
            "--bind-address=127.0.0.1",
            f"--advertise-address={GATEWAY}",
            f"--secure-port={PORT}",
            f"--service-cluster-ip-range={SERVICES}",
            "--tls-cert-file=api.crt",
            "--tls-private-key-file=api.key",
            "--token-auth-file=tokens",
            "--service-account-key-file=api.crt",
            "--service-account-signing-key-file=api.key",
            "--service-account-issuer=test",
            "--enable-priority-and-fairness=false",
            # These two wait for controllers that do not run here.
            "--disable-admission-plugins=TaintNodesByCondition,StorageObjectInUseProtection",
        )

    def await_ready(self) -> None:
        eventually("the API server", lambda: self.request("GET", "/readyz"))
        config = str(self.kubeconfig("default"))
        self._start(
            "kube-controller-manager",
            f"--kubeconfig={config}",
            "--controllers=statefulset,endpointslice,disruption,job,serviceaccount",
            "--leader-elect=false",
            "--secure-port=0",
        )
        scheduler = {
            "apiVersion": "kubescheduler.config.k8s.io/v1",
            "kind": "KubeSchedulerConfiguration",
            "clientConnection": {"kubeconfig": config},
            "leaderElection": {"leaderElect": False},
            # A claim is a directory here, and has no PersistentVolume.
            "profiles": [
                {
                    "plugins": {
                        "multiPoint": {
                            "disabled": [{"name": "VolumeBinding"}, {"name": "VolumeZone"}]
                        }
                    }
                }
            ],
        }
        (self.directory / "scheduler.json").write_text(json.dumps(scheduler))
        self._start("kube-scheduler", "--config=scheduler.json", "--secure-port=0")
        for name in NODES:
            node = {
                "metadata": {"name": name, "labels": {"kubernetes.io/hostname": name}},
                "status": {"allocatable": {"cpu": "64", "memory": "256Gi", "pods": "110"}},
            }
            self.send("POST", "/api/v1/nodes", node)

    def _start(self, *command: str) -> None:
        """It ends with the process namespace."""
        with (self.directory / f"{command[0]}.log").open("w") as log:
            env = {"PATH": os.environ["PATH"], "GOGC": "400"}
            subprocess.Popen(command, cwd=self.directory, env=env, stdout=log, stderr=log)

    def show_logs(self) -> None:
        for log in self.directory.glob("*.log"):
            print(f"--- {log.name}", *log.read_text().splitlines()[-5:], sep="\n")

    def kubeconfig(self, namespace: str) -> Path:
        server = {
            "server": f"https://127.0.0.1:{PORT}",
            "certificate-authority": str(self.directory / "api.crt"),
        }
        context = {"cluster": "test", "user": "test", "namespace": namespace}
        config = {
            "clusters": [{"name": "test", "cluster": server}],
            "users": [{"name": "test", "user": {"token": self._token}}],
            "contexts": [{"name": "test", "context": context}],
            "current-context": "test",
        }
        path = self.directory / f"{namespace}.kubeconfig"
        path.touch(0o600)
        path.write_text(json.dumps(config))
        return path

    def request(
        self, method: str, path: str, body: Object | None = None, timeout: int | None = PATIENCE
    ) -> http.client.HTTPResponse:
        connection = http.client.HTTPSConnection(
            "127.0.0.1", PORT, timeout=timeout, context=self._tls
        )
        kind = "application/strategic-merge-patch+json" if method == "PATCH" else "application/json"
        headers = {
            "Authorization": f"Bearer {self._token}",
            "Content-Type": kind,
            "Connection": "close",
        }
        connection.request(method, path, json.dumps(body) if body else None, headers)
        answer = connection.getresponse()
        if answer.status >= 300:
            check(False, f"{method} {path}: {answer.read().decode()}")
        return answer

    def send(self, method: str, path: str, body: Object | None = None) -> Object:
        with self.request(method, path, body) as answer:
            return dict(json.load(answer))


class Watched:
    """The present objects of one kind, in all namespaces."""

    def __init__(self, api: ControlPlane, path: str) -> None:
        self._objects: dict[tuple[str, str], Object] = {}
        events = api.request("GET", f"{path}?watch=1&resourceVersion=0", timeout=None)
        threading.Thread(target=self._follow, args=(events,), daemon=True).start()

    def _follow(self, events: http.client.HTTPResponse) -> None:
        for event in map(json.loads, events):
            metadata = event["object"]["metadata"]
            key = (metadata["namespace"], metadata["name"])
            objects = {**self._objects, key: event["object"]}
            if event["type"] == "DELETED":
                del objects[key]
            self._objects = objects

    def get(self, namespace: str, name: str) -> Object | None:
        return self._objects.get((namespace, name))

    def all(self) -> list[Object]:
        return list(self._objects.values())
