# For full speed, run the image with packaging/docker/seccomp.json: Docker's default profile blocks io_uring.
# docs/install.md has the commands.

FROM rust:1.95-slim-bookworm AS build
WORKDIR /src
COPY . .
RUN cargo install --locked --path . --root /out && strip --strip-debug /out/bin/corestage

FROM debian:bookworm-slim
RUN groupadd --gid 10911 corestage \
    && useradd --uid 10911 --gid corestage --home-dir /var/lib/corestage --no-create-home corestage \
    && install -d -o corestage -g corestage -m 0750 /var/lib/corestage
COPY --from=build /out/bin/corestage /usr/local/bin/corestage
COPY packaging/docker/healthcheck /usr/local/bin/corestage-healthcheck
COPY packaging/etc/namesrv.conf packaging/docker/broker.conf packaging/docker/serve.conf /etc/corestage/
# For backups to an object store over HTTPS.
COPY --from=build /etc/ssl/certs/ca-certificates.crt /etc/ssl/certs/ca-certificates.crt
COPY LICENSE /usr/share/doc/corestage/

# A number, so that Kubernetes can tell that it is not root.
USER 10911:10911
ENV HOME=/var/lib/corestage
# The address that clients are told to dial. This one suits a client on the host, through a published port.
ENV CORESTAGE_IP=127.0.0.1
WORKDIR /var/lib/corestage
VOLUME /var/lib/corestage
# The name server; the broker's VIP, client and replication ports; gRPC; monitoring.
EXPOSE 9876 10909 10911 10912 8081 5557
HEALTHCHECK --interval=10s --timeout=15s --start-period=30s CMD ["corestage-healthcheck"]
ENTRYPOINT ["corestage"]
# Corestage itself replaces the variable.
CMD ["serve", "-c", "/etc/corestage/serve.conf", "--set", "brokerIP1=${CORESTAGE_IP}"]
