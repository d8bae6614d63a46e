"""TLS on both sides of every connection, set up as RocketMQ's guide does it."""

import ssl
from pathlib import Path

from .peers import REPOSITORY

FILES = REPOSITORY / "tests" / "tls" / "openssl"


def environment(home: Path) -> dict[str, str]:
    """Makes Corestage and any JVM enforce TLS, show a certificate and check the peer's."""
    settings = {
        "tls.test.mode.enable": "false",
        "tls.server.need.client.auth": "require",
        "tls.server.authClient": "true",
        "tls.client.authServer": "true",
    }
    for side in ("server", "client"):
        settings |= {
            f"tls.{side}.certPath": str(FILES / f"{side}.pem"),
            f"tls.{side}.keyPath": str(FILES / f"{side}.key"),
            f"tls.{side}.keyPassword": "123456",
            f"tls.{side}.trustCertPath": str(FILES / "ca.pem"),
        }
    file = home / "tls.properties"
    file.write_text("".join(f"{key}={value}\n" for key, value in settings.items()))
    options = f"-Dtls.server.mode=enforcing -Dtls.enable=true -Dtls.config.file={file}"
    return {"JAVA_OPT": options, "JAVA_TOOL_OPTIONS": options}


def probe_context() -> ssl.SSLContext:
    """For the runner's own questions, which only ask whether a server is up."""
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    context.check_hostname = False
    context.verify_mode = ssl.CERT_NONE
    context.load_cert_chain(FILES / "client.pem", FILES / "client-plain.key")
    return context
