# Prometheus alert rules for Corestage. They expect a scrape job named `corestage`.
# The thresholds are starting points: set those for lag and latency from your own needs.
groups:
  - name: corestage
    rules:
      - alert: CorestageDown
        expr: up{job="corestage"} == 0 or corestage_namesrv_up == 0
        for: 2m
        labels: { severity: critical }
        annotations:
          summary: "{{ $labels.instance }} does not answer"

      - alert: CorestageNotReady
        expr: corestage_ready == 0
        for: 2m
        labels: { severity: critical }
        annotations:
          summary: "{{ $labels.node_id }} is not ready; its /readyz says why"

      - alert: CorestageDiskFull
        expr: corestage_disk_full == 1
        labels: { severity: critical }
        annotations:
          summary: "{{ $labels.node_id }} refuses sends for lack of disk space"

      - alert: CorestageDiskFilling
        expr: corestage_disk_used_bytes / (corestage_disk_used_bytes + corestage_disk_free_bytes) > 0.8
        for: 10m
        labels: { severity: warning }
        annotations:
          summary: "The disk of {{ $labels.node_id }} is over 80% full; by default sends are refused from 90%"

      - alert: CorestageUnreadHoldsDisk
        expr: >-
          corestage_retention_held_bytes
          > on (job, instance) group_left sum by (job, instance) (rocketmq_storage_size) / 2
        for: 5m
        labels: { severity: warning }
        annotations:
          summary: "The disk of {{ $labels.node_id }} is filling, and unread messages of {{ $labels.topic }} keep most of its log; its log names the command that lets go"

      - alert: CorestageDataDamaged
        expr: corestage_shard_damage_reports_total > 0
        labels: { severity: critical }
        annotations:
          summary: "Shard {{ $labels.shard }} of {{ $labels.node_id }} found damaged data; see its log and `corestage store verify`"

      - alert: CorestageSyncsSlow
        expr: histogram_quantile(0.99, rate(corestage_shard_sync_duration_seconds_bucket[5m])) > 1
        for: 10m
        labels: { severity: warning }
        annotations:
          summary: "Syncs on shard {{ $labels.shard }} of {{ $labels.node_id }} take over a second"

      - alert: CorestageSendsSlow
        expr: histogram_quantile(0.99, rate(rocketmq_rpc_latency_bucket{job="corestage"}[5m])) > 250
        for: 10m
        labels: { severity: warning }
        annotations:
          summary: "One send in a hundred takes over 250 ms on {{ $labels.node_id }}"

      - alert: CorestageSendsRefused
        expr: >-
          sum without (result) (rate(corestage_requests_total{request="send",result="refused"}[5m]))
          / sum without (result) (rate(corestage_requests_total{request="send"}[5m])) > 0.01
        for: 5m
        labels: { severity: warning }
        annotations:
          summary: "{{ $labels.node_id }} refuses over 1% of its sends"

      - alert: CorestageCoreSaturated
        expr: rate(corestage_core_busy_seconds_total[5m]) > 0.9
        for: 15m
        labels: { severity: warning }
        annotations:
          summary: "Core {{ $labels.core }} of {{ $labels.node_id }} is over 90% busy"

      - alert: CorestageConnectionsNearLimit
        expr: corestage_connections / corestage_connections_max > 0.9
        for: 5m
        labels: { severity: warning }
        annotations:
          summary: "{{ $labels.node_id }} uses over 90% of maxConnections"

      - alert: CorestageNameServerMissed
        expr: corestage_name_servers_registered < corestage_name_servers
        for: 5m
        labels: { severity: warning }
        annotations:
          summary: "A name server lacks the routes of {{ $labels.node_id }}"

      - alert: CorestageNoMaster
        expr: sum by (cluster, node_id) (corestage_replication_role{role=~"master|leader"}) == 0
        for: 2m
        labels: { severity: critical }
        annotations:
          summary: "No replica of {{ $labels.node_id }} takes sends"

      - alert: CorestageReplicaBehind
        expr: corestage_replication_lag_bytes > 256 * 1024 * 1024
        for: 5m
        labels: { severity: warning }
        annotations:
          summary: "A replica of {{ $labels.node_id }} is over 256 MiB behind"

      - alert: CorestageReplicaLost
        expr: corestage_replication_peers < max_over_time(corestage_replication_peers[1d])
        for: 5m
        labels: { severity: warning }
        annotations:
          summary: "{{ $labels.instance }} is connected to fewer replicas of {{ $labels.node_id }} than within the last day"

      - alert: CorestageAclFilesBroken
        expr: corestage_acl_files_broken == 1
        for: 1m
        labels: { severity: warning }
        annotations:
          summary: "{{ $labels.node_id }} cannot use its ACL files, and keeps older rules"

      - alert: CorestageConsumerBehind
        expr: rocketmq_consumer_lag_latency{job="corestage",is_system="false"} > 600000
        for: 5m
        labels: { severity: warning }
        annotations:
          summary: "{{ $labels.consumer_group }} is over 10 minutes behind in {{ $labels.topic }}"

      - alert: CorestageSubscriptionsDiffer
        expr: corestage_mismatched_groups > 0
        for: 5m
        labels: { severity: warning }
        annotations:
          summary: "Members of a group on {{ $labels.node_id }} subscribe differently, so messages wait; the console names them"

      - alert: CorestageClientIdShared
        expr: corestage_shared_client_ids > 0
        for: 5m
        labels: { severity: warning }
        annotations:
          summary: "Consumers of one group on {{ $labels.node_id }} have the same client id; the log names them"
