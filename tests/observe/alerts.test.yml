# Each rule against a broker that is in trouble and one that is not.
rule_files: [../../conf/alerts.yml]
tests:
  - interval: 1m
    input_series:
      - { series: 'up{job="corestage",node_id="ill"}', values: 0x30 }
      - { series: 'up{job="corestage",node_id="well"}', values: 1x30 }
      - { series: 'corestage_ready{job="corestage",node_id="ill"}', values: 0x30 }
      - { series: 'corestage_ready{job="corestage",node_id="well"}', values: 1x30 }
      - { series: 'corestage_disk_full{job="corestage",node_id="ill"}', values: 1x30 }
      - { series: 'corestage_disk_full{job="corestage",node_id="well"}', values: 0x30 }
      - { series: 'corestage_disk_used_bytes{job="corestage",node_id="ill"}', values: 81x30 }
      - { series: 'corestage_disk_used_bytes{job="corestage",node_id="well"}', values: 79x30 }
      - { series: 'corestage_disk_free_bytes{job="corestage",node_id="ill"}', values: 19x30 }
      - { series: 'corestage_disk_free_bytes{job="corestage",node_id="well"}', values: 21x30 }
      - { series: 'corestage_retention_held_bytes{job="corestage",instance="ill",node_id="ill",topic="T"}', values: 60x30 }
      - { series: 'corestage_retention_held_bytes{job="corestage",instance="well",node_id="well",topic="T"}', values: 40x30 }
      - { series: 'rocketmq_storage_size{job="corestage",instance="ill",node_id="ill"}', values: 100x30 }
      - { series: 'rocketmq_storage_size{job="corestage",instance="well",node_id="well"}', values: 100x30 }
      - { series: 'corestage_shard_damage_reports_total{job="corestage",node_id="ill"}', values: 1x30 }
      - { series: 'corestage_shard_damage_reports_total{job="corestage",node_id="well"}', values: 0x30 }
      - { series: 'corestage_shard_sync_duration_seconds_bucket{job="corestage",node_id="ill",le="0.5"}', values: 0+50x30 }
      - { series: 'corestage_shard_sync_duration_seconds_bucket{job="corestage",node_id="well",le="0.5"}', values: 0+100x30 }
      - { series: 'corestage_shard_sync_duration_seconds_bucket{job="corestage",node_id="ill",le="2"}', values: 0+100x30 }
      - { series: 'corestage_shard_sync_duration_seconds_bucket{job="corestage",node_id="well",le="2"}', values: 0+100x30 }
      - { series: 'corestage_shard_sync_duration_seconds_bucket{job="corestage",node_id="ill",le="+Inf"}', values: 0+100x30 }
      - { series: 'corestage_shard_sync_duration_seconds_bucket{job="corestage",node_id="well",le="+Inf"}', values: 0+100x30 }
      - { series: 'rocketmq_rpc_latency_bucket{job="corestage",node_id="ill",le="100"}', values: 0+50x30 }
      - { series: 'rocketmq_rpc_latency_bucket{job="corestage",node_id="well",le="100"}', values: 0+100x30 }
      - { series: 'rocketmq_rpc_latency_bucket{job="corestage",node_id="ill",le="500"}', values: 0+100x30 }
      - { series: 'rocketmq_rpc_latency_bucket{job="corestage",node_id="well",le="500"}', values: 0+100x30 }
      - { series: 'rocketmq_rpc_latency_bucket{job="corestage",node_id="ill",le="+Inf"}', values: 0+100x30 }
      - { series: 'rocketmq_rpc_latency_bucket{job="corestage",node_id="well",le="+Inf"}', values: 0+100x30 }
      - { series: 'corestage_requests_total{job="corestage",node_id="ill",request="send",result="success"}', values: 0+100x30 }
      - { series: 'corestage_requests_total{job="corestage",node_id="well",request="send",result="success"}', values: 0+1000x30 }
      - { series: 'corestage_requests_total{job="corestage",node_id="ill",request="send",result="refused"}', values: 0+5x30 }
      - { series: 'corestage_requests_total{job="corestage",node_id="well",request="send",result="refused"}', values: 0+5x30 }
      - { series: 'corestage_core_busy_seconds_total{job="corestage",node_id="ill"}', values: 0+58x30 }
      - { series: 'corestage_core_busy_seconds_total{job="corestage",node_id="well"}', values: 0+50x30 }
      - { series: 'corestage_connections{job="corestage",node_id="ill"}', values: 95x30 }
      - { series: 'corestage_connections{job="corestage",node_id="well"}', values: 85x30 }
      - { series: 'corestage_connections_max{job="corestage",node_id="ill"}', values: 100x30 }
      - { series: 'corestage_connections_max{job="corestage",node_id="well"}', values: 100x30 }
      - { series: 'corestage_name_servers{job="corestage",node_id="ill"}', values: 2x30 }
      - { series: 'corestage_name_servers{job="corestage",node_id="well"}', values: 2x30 }
      - { series: 'corestage_name_servers_registered{job="corestage",node_id="ill"}', values: 1x30 }
      - { series: 'corestage_name_servers_registered{job="corestage",node_id="well"}', values: 2x30 }
      - { series: 'rocketmq_consumer_lag_latency{job="corestage",node_id="ill",is_system="false"}', values: 700000x30 }
      - { series: 'rocketmq_consumer_lag_latency{job="corestage",node_id="well",is_system="false"}', values: 500000x30 }
      - { series: 'corestage_mismatched_groups{job="corestage",node_id="ill"}', values: 1x30 }
      - { series: 'corestage_mismatched_groups{job="corestage",node_id="well"}', values: 0x30 }
      - { series: 'corestage_shared_client_ids{job="corestage",node_id="ill"}', values: 1x30 }
      - { series: 'corestage_shared_client_ids{job="corestage",node_id="well"}', values: 0x30 }
      - { series: 'corestage_acl_files_broken{job="corestage",node_id="ill"}', values: 1x30 }
      - { series: 'corestage_acl_files_broken{job="corestage",node_id="well"}', values: 0x30 }
      - { series: 'corestage_replication_lag_bytes{job="corestage",node_id="ill"}', values: 300000000x30 }
      - { series: 'corestage_replication_lag_bytes{job="corestage",node_id="well"}', values: 1000x30 }
      - { series: 'corestage_replication_peers{job="corestage",node_id="ill"}', values: 2x5 1x24 }
      - { series: 'corestage_replication_peers{job="corestage",node_id="well"}', values: 2x30 }
      - { series: 'corestage_replication_role{job="corestage",node_id="ill",role="leader"}', values: 0x30 }
      - { series: 'corestage_replication_role{job="corestage",node_id="well",role="leader"}', values: 1x30 }
    promql_expr_test:
      - expr: count by (node_id) (ALERTS{alertstate="firing"})
        eval_time: 25m
        exp_samples: [{ labels: '{node_id="ill"}', value: 19 }]
