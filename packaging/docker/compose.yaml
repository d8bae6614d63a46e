# A name server and a broker:  docker compose up
# CORESTAGE_IP is the host's address that the ports are published on, and that clients are told to dial.
# The console shows message bodies and is closed. CORESTAGE_OPEN_CONSOLE=true opens it, with no login, to the
# host at 127.0.0.1:5557 and to whatever else reaches the container.
name: corestage

x-corestage: &corestage
  build: ../..
  read_only: true
  cap_drop: [ALL]
  security_opt:
    - no-new-privileges:true
    # Optional, like memlock below. Without them the servers run on epoll instead of io_uring.
    - seccomp=./seccomp.json
  ulimits:
    memlock: { soft: -1, hard: -1 }
    nofile: { soft: 524288, hard: 524288 }
  stop_grace_period: 130s
  restart: unless-stopped

services:
  namesrv:
    <<: *corestage
    command:
      - namesrv
      - --config=/etc/corestage/namesrv.conf
      - --set=metricsPromExporterHost=0.0.0.0
      - --set=metricsPromExporterPort=5557
    ports:
      - "${CORESTAGE_IP:-127.0.0.1}:9876:9876"
      - "127.0.0.1:5558:5557"
    volumes: ["namesrv:/var/lib/corestage"]

  broker:
    <<: *corestage
    command:
      - broker
      - --config=/etc/corestage/broker.conf
      - --set=brokerIP1=${CORESTAGE_IP:-127.0.0.1}
      - --set=namesrvAddr=namesrv:9876
      - --set=grpcServerPort=8081
      - --set=metricsPromExporterHost=0.0.0.0
      - --set=diskMinFreeBytes=1073741824
      - --set=consoleAllowAnonymous=${CORESTAGE_OPEN_CONSOLE:-false}
    environment:
      # For `docker compose exec broker corestage ...`.
      NAMESRV_ADDR: namesrv:9876
    depends_on: [namesrv]
    ports:
      - "${CORESTAGE_IP:-127.0.0.1}:10909:10909"
      - "${CORESTAGE_IP:-127.0.0.1}:10911:10911"
      - "${CORESTAGE_IP:-127.0.0.1}:8081:8081"
      - "127.0.0.1:5557:5557"
    volumes: ["broker:/var/lib/corestage"]

volumes:
  namesrv:
  broker:
