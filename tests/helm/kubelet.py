"""Stands in for the nodes: it runs each scheduled pod under runc, and serves names and Services.

Every pod gets an address that no pod has had. Resource limits and the runtime's default seccomp
profile are not applied.
"""

import base64
import os
import re
import threading
import time
import traceback
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import NoReturn

from clients import get
from containers import (
    REPOSITORY,
    Address,
    Container,
    Engine,
    Failure,
    Forwarder,
    Mount,
    Spec,
    check,
    eventually,
)
from control_plane import ControlPlane, Object, Watched

PERIOD = 0.1


class Kubelet:
    def __init__(self, api: ControlPlane, engine: Engine) -> None:
        self.api, self.engine = api, engine
        self.objects = {
            kind: Watched(api, f"/api/v1/{kind}")
            for kind in ("pods", "secrets", "configmaps", "services", "persistentvolumeclaims")
        }
        self._slices = Watched(api, "/apis/discovery.k8s.io/v1/endpointslices")
        self.pods: dict[str, Pod] = {}
        self.names: dict[str, str] = {}
        self._forwarders: dict[Address, Forwarder] = {}
        self.spawn(self._follow)

    def abort(self) -> NoReturn:
        """Ends the whole test from any thread, with the exception that is being handled."""
        problem = traceback.format_exc()
        self.api.show_logs()
        self.engine.show_logs()
        print(problem, flush=True)
        self.engine.close()
        os._exit(1)

    def spawn(self, work: Callable[[], object]) -> threading.Thread:
        def guarded() -> None:
            try:
                work()
            except Exception:
                if not self.engine.is_closing:
                    self.abort()

        thread = threading.Thread(target=guarded, daemon=True)
        thread.start()
        return thread

    def endpoints(self, namespace: str, service: str) -> list[tuple[Object, Object]]:
        """Each endpoint that gets traffic, with its ports by name."""
        return [
            (endpoint, {port["name"]: port["port"] for port in it["ports"]})
            for it in self._slices.all()
            if it["metadata"]["namespace"] == namespace
            and it["metadata"]["labels"]["kubernetes.io/service-name"] == service
            for endpoint in it["endpoints"] or ()
            if endpoint["conditions"]["ready"]
        ]

    def _targets(self, namespace: str, service: str, port: str) -> list[Address]:
        found = self.endpoints(namespace, service)
        return [(endpoint["addresses"][0], ports[port]) for endpoint, ports in found]

    def _follow(self) -> None:
        while not self.engine.is_closing:
            for pod in self.objects["pods"].all():
                if "nodeName" in pod["spec"] and pod["metadata"]["uid"] not in self.pods:
                    self.pods[pod["metadata"]["uid"]] = started = Pod(self, pod)
                    self.spawn(started.live)
            self._serve_services()
            time.sleep(PERIOD)

    def _serve_services(self) -> None:
        names = {}
        for service in self.objects["services"].all():
            namespace, name = service["metadata"]["namespace"], service["metadata"]["name"]
            domain, ip = f"{name}.{namespace}.svc.cluster.local", service["spec"]["clusterIP"]
            if ip == "None":
                for endpoint, _ in self.endpoints(namespace, name):
                    names[f"{endpoint['hostname']}.{domain}"] = endpoint["addresses"][0]
            elif namespace != "default":
                names[domain] = ip
                for port in service["spec"]["ports"]:
                    if (address := (ip, port["port"])) not in self._forwarders:
                        targets = partial(self._targets, namespace, name, port["name"])
                        self._forwarders[address] = Forwarder(address, targets)
        self.engine.publish(names)
        self.names = names


class Pod:
    def __init__(self, kubelet: Kubelet, pod: Object) -> None:
        self._kubelet = kubelet
        self.metadata, self.spec = pod["metadata"], pod["spec"]
        self.namespace, self.name = self.metadata["namespace"], self.metadata["name"]
        self.host = kubelet.engine.add_host(self.name)
        self.path = f"/api/v1/namespaces/{self.namespace}/pods/{self.name}"
        self._directory = kubelet.engine.scratch / "pods" / self.metadata["uid"]
        self._group = self.spec["securityContext"]["fsGroup"]
        self._projected: dict[str, dict[str, bytes]] = {}
        self.container: Container | None = None
        self.is_ready = self.is_gone = False
        self.restarts = 0
        # Of the containers that have ended.
        self.output = ""
        self.started_at = self.stopped_at = time.monotonic()
        # The other pods of its set that were ready when this one was told to stop.
        self.ready_at_stop: list[str] | None = None

    def _object(self, kind: str, name: str) -> Object:
        watched = self._kubelet.objects[kind]
        return eventually(f"{name} among the {kind}", lambda: watched.get(self.namespace, name))

    def _data(self, kind: str, name: str) -> dict[str, bytes]:
        decode = base64.b64decode if kind == "secrets" else str.encode
        return {key: decode(value) for key, value in self._object(kind, name)["data"].items()}

    def _volume(self, volume: Object) -> Path:
        directory = self._directory / volume["name"]
        if claim := volume.get("persistentVolumeClaim"):
            uid = self._object("persistentvolumeclaims", claim["claimName"])["metadata"]["uid"]
            directory = self._kubelet.engine.disk / "claims" / uid
        if not directory.exists():
            directory.mkdir(parents=True, exist_ok=True)
            os.chown(directory, 0, self._group)
            directory.chmod(0o2775)
        if source := volume.get("secret"):
            self._project(directory, self._data("secrets", source["secretName"]), source)
        elif source := volume.get("configMap"):
            self._project(directory, self._data("configmaps", source["name"]), source)
        else:
            check(claim or "emptyDir" in volume, f"an unknown kind of volume: {volume}")
        return Path(directory)

    def _project(self, directory: Path, files: dict[str, bytes], source: Object) -> None:
        """As a kubelet does, with links that all change at once."""
        if self._projected.get(directory.name) == files:
            return
        self._projected[directory.name] = files
        version = directory / f"..{time.time_ns()}"
        version.mkdir()
        for name, content in files.items():
            (version / name).write_bytes(content)
            (version / name).chmod(source["defaultMode"])
        (directory / "..new").symlink_to(version.name)
        (directory / "..new").replace(directory / "..data")
        for name in files:
            if not (directory / name).is_symlink():
                (directory / name).symlink_to(f"..data/{name}")

    def _start(self, container: Object) -> Container:
        engine, env = self._kubelet.engine, {}
        volumes = {it["name"]: self._volume(it) for it in self.spec["volumes"]}
        for source in container.get("envFrom", ()):
            found = self._data("secrets", source["secretRef"]["name"])
            env.update({name: value.decode() for name, value in found.items()})
        for it in container.get("env", ()):
            field = it.get("valueFrom", {}).get("fieldRef", {}).get("fieldPath")
            env[it["name"]] = {None: it.get("value"), "metadata.name": self.name}[field]
        words = container.get("command", engine.image.words("ENTRYPOINT")) + container.get(
            "args", []
        )
        security = container["securityContext"]
        profile = security.get("seccompProfile", {}).get("localhostProfile")
        spec = Spec(
            [re.sub(r"\$\((\w+)\)", lambda it: env.get(it[1], it[0]), word) for word in words],
            env,
            [
                Mount(volumes[it["name"]], it["mountPath"], it.get("readOnly", False))
                for it in container["volumeMounts"]
            ],
            user=self.spec["securityContext"]["runAsUser"],
            read_only=security["readOnlyRootFilesystem"],
            seccomp=profile and REPOSITORY / "packaging/docker" / profile,
        )
        return engine.start(self.host, spec)

    def _report(self, phase: str) -> None:
        ready = {
            "type": "Ready",
            "status": str(self.is_ready),
            "lastTransitionTime": time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime()),
        }
        status = {"phase": phase, "podIP": self.host.ip, "conditions": [ready]}
        self._kubelet.api.send("PATCH", f"{self.path}/status", {"status": status})

    def _complete(self, container: Object) -> None:
        started = self._start(container)
        check(started.process.wait() == 0, f"{container['name']} of {self.name}: {started.log()}")
        self.output += started.log()

    def passes(self, probe: str) -> bool:
        [container] = self.spec["containers"]
        request = container[probe]["httpGet"]
        [port] = (it["containerPort"] for it in container["ports"] if it["name"] == request["port"])
        return self.answers(request["path"], port)

    def answers(self, route: str, port: int = 5557) -> bool:
        try:
            return get((self.host.ip, port), route)[0] == 200
        except OSError:
            return False

    def execute(self, *command: str) -> str:
        if not self.container:
            raise Failure(f"{self.name} has not started")
        return self.container.execute(*command)

    def has_logged(self, text: str) -> bool:
        return self.container is not None and text in self.container.log()

    def live(self) -> None:
        self._report("Pending")
        for container in self.spec.get("initContainers", ()):
            self._complete(container)
        [container] = self.spec["containers"]
        if self.spec["restartPolicy"] == "Never":
            self._complete(container)
            self.is_gone = True
            self._report("Succeeded")
            return
        # A kubelet writes this name into the pod's own /etc/hosts.
        own = f"{self.name}.{self.spec['subdomain']}.{self.namespace}.svc.cluster.local"
        eventually(f"the name {own}", lambda: self._kubelet.names.get(own) == self.host.ip)
        self.container = self._start(container)
        self._report("Running")
        while "deletionTimestamp" not in self._object("pods", self.name)["metadata"]:
            if self.container.process.poll() is not None and not self.restarts:
                self.restarts += 1
                self.container = self._start(container)
            for volume in self.spec["volumes"]:
                if "secret" in volume:
                    self._volume(volume)
            if self.passes("readinessProbe") != self.is_ready:
                self.is_ready = not self.is_ready
                self._report("Running")
            time.sleep(2 * PERIOD)
        self._stop(self.container)

    def _stop(self, container: Container) -> None:
        self.is_ready = False
        self.stopped_at = time.monotonic()
        self.ready_at_stop = [
            it.name
            for it in list(self._kubelet.pods.values())
            if it.metadata["ownerReferences"] == self.metadata["ownerReferences"]
            and it.is_ready
            and it.answers("/readyz")
        ]
        if container.process.poll() is None:
            container.stop()
        self.is_gone = True
        self._kubelet.engine.remove_host(self.host)
        self._kubelet.api.send("DELETE", self.path, {"gracePeriodSeconds": 0})
