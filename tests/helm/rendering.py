"""What can be checked without a cluster."""

import re
from functools import partial

from containers import REPOSITORY, check, passed, refused, run

CHART = REPOSITORY / "packaging/helm/corestage"
REFUSALS = {
    "broker.members=2": "/broker/members",
    "broker.replicas=3": "'replicas' not allowed",
    "brokers[0].name=Broker_A": "/brokers/0/name",
    "brokers[0].name=namesrv": "is taken",
    "brokers[0].name=a,brokers[1].name=a": "is taken",
    f"brokers[0].name={'a' * 43}": "over 45 characters",
    "broker.config.listenPort=1": "sets listenPort itself",
    "broker.config.replicationSecret=shown": "sets replicationSecret itself",
    "broker.config.regionId=a\naclEnable=false": "/broker/config/regionId",
    "tls.requireClientCertificate=true": "needs tls.existingSecret",
    "acl.enabled=false,acl.existingSecret=accounts": "needs acl.enabled",
    "backup.enabled=true": "needs backup.target",
    "backup.enabled=true,backup.target=/backup": "needs backup.existingClaim",
    "backup.target=/var/lib/corestage": "/backup/target",
}


def render(values: str, *options: str) -> str:
    return run("helm", "template", "mq", CHART, "--set", values, *options)


def rendering() -> None:
    run("helm", "lint", "--strict", CHART)
    for values, reason in REFUSALS.items():
        refused(reason, partial(render, values))

    monitor = render("serviceMonitor.enabled=true", "--show-only", "templates/servicemonitor.yaml")
    [job] = set(re.findall(r'job="(\w+)"', (REPOSITORY / "conf/alerts.yml").read_text()))
    check(f"targetLabel: job, replacement: {job} " in monitor, "the alerts want another job name")

    store = "backup.enabled=true,backup.target=s3://bucket/prefix/"
    plain, opted_in = render(store), render(f"{store},backup.instanceMetadata=true")
    check('"--to","s3://bucket/prefix/broker-a",' in plain, "the target is not the broker's own")
    check("--instance-metadata" not in plain, "instance metadata is on by default")
    check(opted_in.count("--instance-metadata") == 2, "instance metadata cannot be turned on")
    passed(f"the chart passes lint, and refuses {len(REFUSALS)} kinds of wrong values")
