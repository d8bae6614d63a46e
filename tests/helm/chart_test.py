"""Follows docs/kubernetes.md. Each scenario has a namespace of its own, and all run at once."""

import base64
import json
import os
import re
import shlex
import sys
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

from clients import Account, get, send_over_grpc
from containers import REPOSITORY, Engine, check, eventually, passed, refused, run
from control_plane import ControlPlane, Object, certify
from kubelet import Kubelet, Pod
from rendering import rendering

MANUAL = (REPOSITORY / "docs/kubernetes.md").read_text()
INSTALL = "helm upgrade --install mq packaging/helm/corestage -f values.yaml"
BROKER, NAMESRV = "mq-broker-a", "mq-namesrv"
CHECKOUT = ("checkout", "only-for-this-test")


class Site:
    """An operator's directory and namespace, which enforces the restricted pod standard."""

    def __init__(self, kubelet: Kubelet, namespace: str) -> None:
        self.kubelet, self.api, self.namespace = kubelet, kubelet.api, namespace
        self.directory = kubelet.engine.scratch / "sites" / namespace
        self.directory.mkdir(parents=True)
        (self.directory / "packaging").symlink_to(REPOSITORY / "packaging")
        self.env = {"KUBECONFIG": str(self.api.kubeconfig(namespace)), "HOME": str(self.directory)}
        self.domain = f"{namespace}.svc.cluster.local"
        self.tool_options: list[str | Path] = ["-n", f"{NAMESRV}.{self.domain}:9876"]
        labels = {f"pod-security.kubernetes.io/{it}": "restricted" for it in ("enforce", "warn")}
        self.api.send(
            "POST", "/api/v1/namespaces", {"metadata": {"name": namespace, "labels": labels}}
        )
        # Small and quick, and free of how full this machine's disk is.
        config = {
            "shardCount": 2,
            "coreCount": 1,
            "busyPollMicros": 0,
            "mappedFileSizeCommitLog": 1 << 20,
            "diskMinFreeBytes": 1,
            "shutdownForwardingTime": 0,
        }
        self.values: Object = {"broker": {"config": config}, "nameServer": {"minReadySeconds": 0}}

    def shell(self, line: str) -> str:
        script = f"cd {shlex.quote(str(self.directory))} && {{ {line}; }} 2>&1"
        return run("bash", "-o", "pipefail", "-c", script, env=self.env)

    def follow(self, line: str, more: str = "") -> str:
        """Runs a line of the manual. There is no kubelet for `kubectl exec` to ask."""
        check(
            re.search(rf"^{re.escape(line)}( +#.*)?$", MANUAL, re.M), f"not in the manual: {line}"
        )
        if inside := re.fullmatch(r"kubectl exec (\S+) -- (.*)", line):
            return self.pods("")[inside[1]].execute(*shlex.split(inside[2]))
        return self.shell(f"{line} {more}")

    def delete_pods(self, of: str = "") -> None:
        """kubectl's own wait can take a pod's successor for the pod."""
        pods = self.pods(of)
        self.shell(f"kubectl delete pods --wait=false --ignore-not-found {' '.join(pods)}")
        eventually("the pods to end", lambda: all(it.is_gone for it in pods.values()))

    def delete_first_pod(self) -> None:
        pod = self.pods(BROKER)[f"{BROKER}-0"]
        self.follow("kubectl delete pod mq-broker-a-0", "--wait=false")
        eventually("the pod to end", lambda: pod.is_gone)

    def install(self) -> None:
        (self.directory / "values.yaml").write_text(json.dumps(self.values))
        said = self.follow(INSTALL)
        check("warning" not in said.lower(), f"the API server warns: {said}")

    def pods(self, of: str) -> dict[str, Pod]:
        return {
            it.name: it
            for it in list(self.kubelet.pods.values())
            if it.namespace == self.namespace
            and not it.is_gone
            and (not of or re.fullmatch(rf"{of}-\d+", it.name))
        }

    def await_rollout(self, name: str) -> list[Pod]:
        path = f"/apis/apps/v1/namespaces/{self.namespace}/statefulsets/{name}"

        def rolled_out() -> list[Pod] | None:
            found, pods = self.api.send("GET", path), list(self.pods(name).values())
            status, wanted = found["status"], found["spec"]["replicas"]
            is_done = (
                status.get("observedGeneration") == found["metadata"]["generation"]
                and status.get("updatedReplicas") == status.get("readyReplicas") == wanted
                and len(pods) == len(self.kubelet.endpoints(self.namespace, name)) == wanted
                and all(it.is_ready for it in pods)
            )
            return pods if is_done else None

        pods = eventually(f"the rollout of {name} in {self.namespace}", rolled_out)
        for pod in pods:
            check(pod.passes("startupProbe") and pod.passes("livenessProbe"), f"{pod.name} is ill")
            check(not pod.restarts, f"{pod.name} was restarted")
        return pods

    def await_routes(self, brokers: int) -> None:
        """Until each name server lists that many."""
        listed = re.compile(rf"^corestage_namesrv_brokers\S* {brokers}$", re.M)

        def lists_all(pod: Pod) -> object:
            return listed.search(get((pod.host.ip, 5557), "/metrics")[1])

        for pod in self.await_rollout(NAMESRV):
            eventually(f"the brokers to register with {pod.name}", partial(lists_all, pod))

    def admin(self) -> Account:
        line = "kubectl get secret mq-keys -o jsonpath='{.data.adminSecretKey}' | base64 -d"
        return "operator", self.follow(line)

    def tool(self, account: Account | None, *arguments: str) -> str:
        """As a client that knows only the name servers' Service."""
        keys = ["--access-key", account[0], "--secret-key", account[1]] if account else []
        return run(sys.argv[1], *arguments, *self.tool_options, *keys)

    def expect_orders(self, account: Account, *wanted: str) -> None:
        read = partial(self.tool, account, "tail", "Orders", "--no-follow", "--raw")
        bodies = eventually("the messages", read).split()
        check(sorted(bodies) == sorted(wanted), f"wanted {wanted}, but Orders holds {bodies}")

    def write_accounts(self, secret: str) -> None:
        account = f"accessKey: checkout, secretKey: {secret}, topicPerms: [Orders=PUB]"
        (self.directory / "accounts.yml").write_text(f"accounts:\n  - {{ {account} }}\n")
        self.follow(
            "kubectl create secret generic mq-accounts --from-file=accounts.yml"
            " --dry-run=client -o yaml | kubectl apply -f -",
            # That would take seconds, to fetch the schemas.
            "--validate=false",
        )

    def use_backups(self) -> None:
        claim = {"accessModes": ["ReadWriteMany"], "resources": {"requests": {"storage": "1Gi"}}}
        claims = f"/api/v1/namespaces/{self.namespace}/persistentvolumeclaims"
        self.api.send("POST", claims, {"metadata": {"name": "backups"}, "spec": claim})
        self.values["backup"] = {
            "enabled": True,
            "target": "/backup",
            "existingClaim": "backups",
            "bytesPerSecond": 100_000_000,
        }

    def back_up(self) -> None:
        self.follow("kubectl create job backup-now --from=cronjob/mq-broker-a-backup")
        self.follow("kubectl wait --for=condition=complete --timeout=1h job/backup-now")
        pods = [it for it in list(self.kubelet.pods.values()) if it.namespace == self.namespace]
        [job] = (it for it in pods if it.name.startswith("backup-now"))
        node = self.pods(BROKER)[f"{BROKER}-0"].spec["nodeName"]
        check(job.spec["nodeName"] == node, "the job is not on the volume's node")
        check("warning" not in job.output.lower(), f"the job warns: {job.output}")

    def use_mutual_tls(self) -> None:
        here = self.directory
        certify(here, "ca")
        signed = ("-CA", here / "ca.crt", "-CAkey", here / "ca.key")
        certify(here, "tls", *signed, "-addext", "basicConstraints=CA:FALSE")
        self.follow(
            "kubectl create secret generic mq-tls"
            " --from-file=tls.crt --from-file=tls.key --from-file=ca.crt"
        )
        self.values["tls"] = {"existingSecret": "mq-tls", "requireClientCertificate": True}
        files = {"certPath": "tls.crt", "keyPath": "tls.key", "trustCertPath": "ca.crt"}
        lines = "".join(f"tls.client.{key}={here / name}\n" for key, name in files.items())
        (here / "client.properties").write_text(lines)
        self.tool_options += ["--tls-config", here / "client.properties"]


def group(site: Site) -> None:
    site.write_accounts(CHECKOUT[1])
    site.values["acl"] = {"existingSecret": "mq-accounts"}
    site.install()
    founders = site.await_rollout(BROKER)
    site.await_routes(4)
    site.follow("kubectl rollout status statefulset/mq-broker-a")
    check(len({it.spec["nodeName"] for it in founders}) == 3, "members share a node")
    status = site.follow("kubectl exec mq-broker-a-0 -- corestage status")
    check(f"{BROKER}.{site.domain}:10911" in status, f"the route has no stable address: {status}")

    admin = site.admin()
    site.tool(admin, "topic", "create", "Orders")
    # The Service takes the members in turn.
    for _ in founders:
        eventually("a route", partial(site.tool, CHECKOUT, "send", "Orders", "remoting"))
        send_over_grpc((f"{BROKER}.{site.domain}", 8081), "Orders", "grpc", CHECKOUT)
    refused("access denied", partial(site.tool, None, "send", "Orders", "stranger"))
    passed("a Raft group serves both protocols at its Service, and only to its accounts")

    site.write_accounts("another-secret")
    for pod in founders:
        eventually("the new accounts", partial(pod.has_logged, "the ACL files have changed"))
    refused("access denied", partial(site.tool, CHECKOUT, "send", "Orders", "stale"))

    monitored = [
        endpoint["addresses"][0]
        for service in site.kubelet.objects["services"].all()
        if service["metadata"]["namespace"] == site.namespace
        for endpoint, ports in site.kubelet.endpoints(site.namespace, service["metadata"]["name"])
        if "monitor" in ports
    ]
    check(sorted(monitored) == sorted(it.host.ip for it in site.pods("").values()), f"{monitored}")
    for pod in founders:
        check("corestage_ready" in get((pod.host.ip, 5557), "/metrics")[1], "there are no metrics")
        check(get((pod.host.ip, 5557), "/api/overview")[0] == 401, "the console is open")
    budget = f"/apis/policy/v1/namespaces/{site.namespace}/poddisruptionbudgets/{BROKER}"
    eventually(
        "the budget", lambda: site.api.send("GET", budget)["status"]["disruptionsAllowed"] == 1
    )
    passed("accounts change with their Secret, each pod has metrics, and one member may be evicted")

    site.values["broker"]["config"]["fileReservedTime"] = 48
    site.install()
    members = site.await_rollout(BROKER)
    for pod in founders:
        check(len(pod.ready_at_stop or ()) == 2, f"{pod.name} stopped beside {pod.ready_at_stop}")
    config = members[0].execute("corestage", "broker", "-c", "/etc/corestage/broker.conf", "-p")
    check("fileReservedTime=48" in config, "the new value is not in the config")
    site.tool(admin, "send", "Orders", "later")
    site.expect_orders(admin, *["remoting", "grpc"] * 3, "later")
    passed("a rollout waits for each member, gives each a new address, and keeps keys and messages")


def lone(site: Site) -> None:
    site.use_mutual_tls()
    site.follow(
        "kubectl create secret generic my-keys"
        ' --from-literal=replicationSecret="$(openssl rand -hex 16)"'
        ' --from-literal=adminSecretKey="$(openssl rand -hex 16)"'
    )
    site.values |= {"keys": {"existingSecret": "my-keys"}, "seccompProfile": "seccomp.json"}
    site.values["nameServer"]["replicas"] = 1
    site.values["broker"]["config"]["autoCreateTopicEnable"] = True
    own = {"autoCreateTopicEnable": False}
    site.values["brokers"] = [{"name": "broker-a", "members": 1, "config": own}]
    site.install()
    [broker] = site.await_rollout(BROKER)
    site.await_routes(1)
    keys = site.api.send("GET", f"/api/v1/namespaces/{site.namespace}/secrets/my-keys")["data"]
    admin = ("operator", base64.b64decode(keys["adminSecretKey"]).decode())

    refused("Orders", partial(site.tool, admin, "send", "Orders", "early"))
    broker.execute("corestage", "topic", "create", "Orders")
    eventually("a route", partial(site.tool, admin, "send", "Orders", "secret"))
    for anonymous in ([], ["--tls"]):
        refused("status 3", partial(run, sys.argv[1], "status", *site.tool_options[:2], *anonymous))
    passed("a lone broker runs with its own keys, mutual TLS and the seccomp profile")

    site.values["broker"]["config"]["diskMinFreeBytes"] = 1 << 52
    site.install()

    def is_full() -> bool:
        pods = site.pods(BROKER).values()
        return any("disk" in get((it.host.ip, 5557), "/readyz")[1] for it in pods if it != broker)

    eventually("a full disk", is_full)
    site.expect_orders(admin, "secret")
    passed("with a full disk it is not ready, and can still be read at its Service")


def backup(site: Site) -> None:
    site.use_backups()
    site.values["nameServer"]["replicas"] = site.values["broker"]["members"] = 1
    site.install()
    site.await_rollout(BROKER)
    site.await_routes(1)
    admin = site.admin()
    eventually("a route", partial(site.tool, admin, "send", "Orders", "saved"))
    site.back_up()
    site.tool(admin, "send", "Orders", "unsaved")

    site.follow("helm uninstall mq")
    # Kubernetes' garbage collector does not run here.
    site.delete_pods()
    site.follow("kubectl delete pvc -l app.kubernetes.io/instance=mq,corestage/broker=broker-a")
    site.values["brokers"] = [{"name": "broker-a", "members": 3, "restoreFrom": "/backup/broker-a"}]
    site.install()
    site.await_rollout(BROKER)
    site.expect_orders(admin, "saved")
    site.tool(admin, "send", "Orders", "later")
    site.delete_first_pod()
    site.await_rollout(BROKER)
    site.expect_orders(admin, "saved", "later")
    passed("the job backs a running broker up, and a new group is restored from that, once")


def members(site: Site) -> None:
    site.use_backups()
    site.use_mutual_tls()
    site.values["nameServer"]["replicas"] = site.values["broker"]["members"] = 1
    site.install()
    site.await_rollout(BROKER)
    site.await_routes(1)
    admin = site.admin()
    eventually("a route", partial(site.tool, admin, "send", "Orders", "first"))

    def resize(count: int) -> None:
        site.values["broker"]["members"] = count
        site.install()

    def await_waiting(name: str) -> None:
        def living() -> Pod | None:
            pod = site.pods(BROKER).get(name)
            return pod if pod and pod.passes("livenessProbe") else None

        pod = eventually(f"{name} to live", living)
        check(not pod.passes("readinessProbe"), f"{name} is ready, and cannot serve")

    def expect_voters(count: int) -> None:
        def all_vote() -> bool:
            listed = site.follow(
                "kubectl exec mq-broker-a-0 -- corestage member list --broker broker-a"
            )
            return len(re.findall(r"(leader|follower) +up", listed)) == count

        site.await_rollout(BROKER)
        eventually(f"{count} voters", all_vote)
        site.expect_orders(admin, "first")

    resize(3)
    await_waiting("mq-broker-a-2")
    site.delete_first_pod()
    expect_voters(3)
    site.back_up()
    passed("a lone broker becomes a group over TLS, and the job backs a member up")

    resize(4)
    await_waiting("mq-broker-a-3")
    site.follow(
        "kubectl exec mq-broker-a-0 -- corestage member add"
        " n3-mq-broker-a-3.mq-broker-a-pods.messaging.svc.cluster.local:40911 --broker broker-a"
    )
    expect_voters(4)
    site.follow("kubectl exec mq-broker-a-0 -- corestage member remove n3 --broker broker-a")
    resize(3)
    expect_voters(3)
    site.follow("kubectl delete pvc data-mq-broker-a-3")
    passed("a member is added and removed")

    site.follow("kubectl delete pvc data-mq-broker-a-0 --wait=false")
    site.delete_first_pod()
    expect_voters(3)
    passed("the founder's volume is replaced")

    site.delete_pods()
    expect_voters(3)
    passed("the group comes back after all pods have moved at once")

    site.values["broker"]["config"]["diskMinFreeBytes"] = 1 << 52
    site.install()
    site.delete_pods(BROKER)
    for number in range(3):
        await_waiting(f"{BROKER}-{number}")
    patch = """kubectl patch service mq-broker-a -p '{"spec":{"publishNotReadyAddresses":true}}'"""
    site.follow(patch)
    site.expect_orders(admin, "first")
    site.shell(patch.replace("true", "false"))
    site.install()
    passed("with every disk full, the Service can be opened to consumers")


def name_servers(site: Site) -> None:
    pause = 4
    site.values["broker"]["members"] = 1
    site.values["nameServer"]["minReadySeconds"] = pause
    site.install()
    site.await_routes(1)
    first = site.pods(NAMESRV)[f"{NAMESRV}-0"]
    site.values["nameServer"]["config"] = {"orderMessageEnable": True}
    site.install()
    site.await_routes(1)
    # Kubernetes counts in whole seconds.
    waited = first.stopped_at - site.pods(NAMESRV)[f"{NAMESRV}-1"].started_at
    check(waited > pause - 1, f"the second name server was stopped after {waited:.1f} s")
    passed("a rollout pauses between the name servers, and the broker finds both again")


SCENARIOS: dict[str, Callable[[Site], None]] = {
    it.__name__: it for it in (group, lone, backup, members, name_servers)
}
USUAL = ("group", "lone", "backup")


def main() -> None:
    scratch, names = Path(sys.argv[2]), sys.argv[3:] or USUAL
    check(SCENARIOS.keys() >= set(names), f"the scenarios are {', '.join(SCENARIOS)}")
    os.environ.pop("NAMESRV_ADDR", None)
    engine = Engine(Path(sys.argv[1]), scratch)
    api = ControlPlane(engine.scratch / "control-plane")
    with ThreadPoolExecutor() as pool:
        rendered = pool.submit(rendering)
        try:
            api.await_ready()
        except BaseException:
            api.show_logs()
            raise
    rendered.result()
    kubelet = Kubelet(api, engine)
    passed("the control plane is up")

    # The manual names the namespace only where it adds a member.
    sites = {
        it: Site(kubelet, "messaging" if it == "members" else it.replace("_", "-")) for it in names
    }
    for thread in [kubelet.spawn(partial(SCENARIOS[it], site)) for it, site in sites.items()]:
        thread.join()
    engine.close()


if __name__ == "__main__":
    main()
