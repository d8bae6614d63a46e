"""Starts the image and the compose file as docs/install.md says, and uses them from the host."""

import json
import os
import re
import sys
from collections.abc import Iterable
from pathlib import Path

from clients import get, send_over_grpc
from containers import (
    REPOSITORY,
    Address,
    Container,
    Engine,
    Forwarder,
    Host,
    Mount,
    Spec,
    check,
    eventually,
    passed,
    run,
)

LOOPBACK = "127.0.0.1"
MONITOR = (LOOPBACK, 5557)


def volume(engine: Engine, name: str, target: str) -> Mount:
    """As Docker makes one, with the owner of the image's directory."""
    directory = engine.disk / "volumes" / name
    directory.mkdir(parents=True, exist_ok=True)
    os.chown(directory, engine.image.user, engine.image.user)
    return Mount(directory, target)


def publish(host: Host, ports: Iterable[tuple[Address, int]]) -> list[Forwarder]:
    def forward(outside: Address, inside: int) -> Forwarder:
        return Forwarder(outside, lambda: [(host.ip, inside)])

    return [forward(*it) for it in ports]


def tool(*arguments: str) -> str:
    return run(sys.argv[1], *arguments, "-n", f"{LOOPBACK}:9876")


def use_from_the_host(engine: Engine, broker: Container, life: int) -> None:
    eventually("/readyz", lambda: get(MONITOR, "/readyz")[0] == 200)
    broker.execute(*engine.image.words("HEALTHCHECK"))
    # Only on Linux could the host dial the container's own address.
    status = tool("status")
    check(re.search(rf"broker-a +master +{LOOPBACK}:10911", status), f"the route is: {status}")
    tool("send", "Greetings", "remoting")
    send_over_grpc((LOOPBACK, 8081), "Greetings", "grpc")
    bodies = sorted(tool("tail", "Greetings", "--no-follow", "--raw").split())
    check(bodies == ["grpc"] * life + ["remoting"] * life, f"the topic holds {bodies}")
    check("rocketmq_messages_in_total" in get(MONITOR, "/metrics")[1], "there are no metrics")
    for route in ("/", "/api/messages?topic=Greetings&key=any"):
        check(get(MONITOR, route)[0] == 403, f"the console's {route} is open")


def docker_run(engine: Engine) -> None:
    manual = (REPOSITORY / "docs/install.md").read_text()
    line = next(it for it in manual.splitlines() if it.startswith("docker run "))
    check(re.fullmatch(r"docker run( -p \S+)+ corestage", line), f"more than -p in: {line}")
    ports = [((ip, int(a)), int(b)) for ip, a, b in re.findall(r"-p (\S+):(\d+):(\d+)", line)]
    command = engine.image.words("ENTRYPOINT") + engine.image.words("CMD")
    mounts = [volume(engine, "run", engine.image.settings["VOLUME"])]
    for life in (1, 2):
        host = engine.add_host(f"container{life}")
        server = engine.start(host, Spec(command, mounts=mounts))
        forwarders = publish(host, ports)
        use_from_the_host(engine, server, life)
        server.stop()
        for forwarder in forwarders:
            forwarder.close()
    passed("with only -p, the host can send and scrape, the console is shut, and the volume lasts")

    host = engine.add_host("mq")
    engine.publish({"mq": host.ip})
    server = engine.start(host, Spec(command, {"CORESTAGE_IP": "mq"}, mounts))
    eventually("/readyz", lambda: server.execute("corestage-healthcheck", "/readyz"))
    send = ["corestage", "send", "-n", "mq:9876", "Greetings", "neighbour"]
    client = engine.start(engine.add_host("client"), Spec(send, mounts=mounts))
    check(client.process.wait() == 0, "another container cannot send")
    server.stop()
    passed("with CORESTAGE_IP, so can another container")


def compose_up(engine: Engine) -> None:
    directory = REPOSITORY / "packaging/docker"
    os.chdir(directory)
    services = json.loads(run("docker-compose", "config", "--format", "json"))["services"]
    hosts = {name: engine.add_host(name) for name in services}
    engine.publish({name: host.ip for name, host in hosts.items()})
    started = {}
    for name in sorted(services, key=lambda it: "depends_on" in services[it]):
        service = services[name]
        options = dict(it.split("=") for it in service["security_opt"] if "=" in it)
        spec = Spec(
            engine.image.words("ENTRYPOINT") + service["command"],
            service.get("environment", {}),
            [volume(engine, it["source"], it["target"]) for it in service["volumes"]],
            read_only=service["read_only"],
            seccomp=directory / options["seccomp"],
        )
        started[name] = engine.start(hosts[name], spec)
        ports = [((it["host_ip"], int(it["published"])), it["target"]) for it in service["ports"]]
        publish(hosts[name], ports)
    use_from_the_host(engine, started["broker"], 1)
    started["broker"].execute("corestage", "send", "Greetings", "inside")
    started["namesrv"].execute(*engine.image.words("HEALTHCHECK"))
    metrics = get((LOOPBACK, 5558), "/metrics")[1]
    check("corestage_namesrv_up" in metrics, "the name server has no metrics")
    for container in reversed(started.values()):
        container.stop()
    passed("the compose file serves the host too, read-only and under the seccomp profile")


def main() -> None:
    engine = Engine(Path(sys.argv[1]), Path(sys.argv[2]))
    try:
        docker_run(engine)
        compose_up(engine)
    except BaseException:
        engine.show_logs()
        raise
    finally:
        engine.close()


if __name__ == "__main__":
    main()
