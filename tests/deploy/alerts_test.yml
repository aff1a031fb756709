# Unit tests for `promtool test rules`. Each alert is checked before it fires and while it fires.
# An entry without exp_alerts expects that the alert is not firing.
rule_files:
  - ../../deploy/prometheus/alerts.yml

tests:
  - interval: 1m
    input_series:
      - {series: 'up{job="kvferry-leader"}', values: 1 1 0 1 0 0 0}
    alert_rule_test:
      - {eval_time: 3m, alertname: KvferryLeaderDown}
      - eval_time: 6m
        alertname: KvferryLeaderDown
        exp_alerts:
          - exp_labels: {severity: critical, job: kvferry-leader}
            exp_annotations: {summary: The leader cannot be scraped; no transfer runs without it.}

  - interval: 1m
    input_series:
      - {series: 'kvferry_leader_serving{pod="a"}', values: 1 1 0 0 0 0 0}
      - {series: 'kvferry_leader_serving{pod="b"}', values: 0 0 1 1 0 0 0}
    alert_rule_test:
      - {eval_time: 3m, alertname: KvferryNoLeaderElected}
      - eval_time: 6m
        alertname: KvferryNoLeaderElected
        exp_alerts:
          - exp_labels: {severity: critical}
            exp_annotations: {summary: Every leader is a standby. Their logs say why none can use the Lease.}

  - interval: 1m
    input_series:
      - {series: 'kvferry_group_ranks{group="a"}', values: 4x5}
      - {series: 'kvferry_group_ranks_present{group="a"}', values: 4 4 4 3 3 3}
      - {series: 'kvferry_group_drained{group="a"}', values: 0x5}
      - {series: 'kvferry_group_ranks{group="drained"}', values: 4x5}
      - {series: 'kvferry_group_ranks_present{group="drained"}', values: 4 4 0 0 0 0}
      - {series: 'kvferry_group_drained{group="drained"}', values: 0 1 1 1 1 1}
    alert_rule_test:
      - {eval_time: 2m, alertname: KvferryRankMissing}
      - eval_time: 5m
        alertname: KvferryRankMissing
        exp_alerts:
          - exp_labels: {severity: critical, group: a}
            exp_annotations: {summary: "Group a lacks 1 of its ranks, and refuses transfers."}

  - interval: 1m
    input_series:
      - {series: 'kvferry_transfers_total{outcome="checksum_mismatch"}', values: _x3 1x30 2x5}
    alert_rule_test:
      - {eval_time: 2m, alertname: KvferryBytesDamaged}
      - eval_time: 4m
        alertname: KvferryBytesDamaged
        exp_alerts: &damaged
          - exp_labels: {severity: critical}
            exp_annotations:
              summary: A checksum failed, and the damaged blocks were not served. Check the disks and the network.
      - {eval_time: 30m, alertname: KvferryBytesDamaged}
      - {eval_time: 36m, alertname: KvferryBytesDamaged, exp_alerts: *damaged}

  - interval: 1m
    input_series:
      - {series: 'kvferry_transfers_total{outcome="ok"}', values: 0+60x30}
      - {series: 'kvferry_transfers_total{outcome="cancelled"}', values: 0+30x30}
      - {series: 'kvferry_transfers_total{outcome="worker_lost"}', values: 0x15 10+10x15}
    alert_rule_test:
      - {eval_time: 14m, alertname: KvferryTransfersFailing}
      - eval_time: 30m
        alertname: KvferryTransfersFailing
        exp_alerts:
          - exp_labels: {severity: warning}
            exp_annotations: {summary: 10% of transfers fail or are refused.}

  - interval: 1m
    input_series:
      - {series: 'kvferry_transfers_in_flight{group="a",state="running"}', values: 9x15}
      - {series: 'kvferry_transfers_in_flight{group="a",state="unsettled"}', values: 0x6 1x8}
    alert_rule_test:
      - {eval_time: 8m, alertname: KvferryTransfersUnsettled}
      - eval_time: 14m
        alertname: KvferryTransfersUnsettled
        exp_alerts:
          - exp_labels: {severity: warning, group: a, state: unsettled}
            exp_annotations:
              summary: Group a has failed transfers whose blocks are still held by a lost process or by stuck I/O.

  - interval: 1m
    input_series:
      - {series: 'kvferry_transfer_duration_seconds_bucket{route="r",le="5.0"}', values: 0+100x15 1590+90x20}
      - {series: 'kvferry_transfer_duration_seconds_bucket{route="r",le="10.0"}', values: 0+100x36}
      - {series: 'kvferry_transfer_duration_seconds_bucket{route="r",le="+Inf"}', values: 0+100x36}
    alert_rule_test:
      - {eval_time: 15m, alertname: KvferryTransfersSlow}
      - eval_time: 35m
        alertname: KvferryTransfersSlow
        exp_alerts:
          - exp_labels: {severity: warning, route: r}
            exp_annotations: {summary: One transfer in a hundred on r takes more than 5 s.}

  - interval: 1m
    input_series:
      - {series: 'kvferry_worker_transfer_duration_seconds_count{group="a",rank="0"}', values: 0+10x36}
      - {series: 'kvferry_worker_transfer_duration_seconds_count{group="a",rank="1"}', values: 0+10x36}
      - {series: 'kvferry_worker_transfer_duration_seconds_sum{group="a",rank="0"}', values: 0+1x36}
      - {series: 'kvferry_worker_transfer_duration_seconds_sum{group="a",rank="1"}', values: 0+2x15 35+5x20}
    alert_rule_test:
      - {eval_time: 15m, alertname: KvferryRankLagging}
      - eval_time: 35m
        alertname: KvferryRankLagging
        exp_alerts:
          - exp_labels: {severity: warning, group: a, rank: "1"}
            exp_annotations: {summary: Rank 1 of group a takes over three times as long as the fastest.}

  - interval: 1m
    input_series:
      - {series: kvferry_unauthenticated_calls_total, values: 0 1x14 2+1x15}
    alert_rule_test:
      - {eval_time: 14m, alertname: KvferryCallersTurnedAway}
      - eval_time: 30m
        alertname: KvferryCallersTurnedAway
        exp_alerts:
          - exp_labels: {severity: warning}
            exp_annotations: {summary: The leader keeps refusing calls that lack the right token.}

  - interval: 1m
    input_series:
      - {series: 'kvferry_worker_disk_blocks_lost_total{group="a", rank="1"}', values: 0 0 0 2x30}
    alert_rule_test:
      - {eval_time: 2m, alertname: KvferryDiskLosingBlocks}
      - eval_time: 4m
        alertname: KvferryDiskLosingBlocks
        exp_alerts:
          - exp_labels: {severity: warning, group: a, rank: "1"}
            exp_annotations: {summary: The disk of rank 1 of group a has lost blocks.}
      - {eval_time: 30m, alertname: KvferryDiskLosingBlocks}

  - interval: 1m
    input_series:
      - {series: 'kvferry_worker_disk_wait_seconds{group="a", rank="1"}', values: 0 0.1 50 110 0}
    alert_rule_test:
      - {eval_time: 1m, alertname: KvferryDiskHanging}
      - eval_time: 3m
        alertname: KvferryDiskHanging
        exp_alerts:
          - exp_labels: {severity: critical, group: a, rank: "1"}
            exp_annotations: {summary: The disk of rank 1 of group a does not answer.}
      - {eval_time: 4m, alertname: KvferryDiskHanging}

  - interval: 1m
    input_series:
      - {series: 'kvferry_cache_declined_blocks_total{group="a"}', values: 0+10x30}
    alert_rule_test:
      - {eval_time: 10m, alertname: KvferryCacheDeclining}
      - eval_time: 20m
        alertname: KvferryCacheDeclining
        exp_alerts:
          - exp_labels: {severity: warning, group: a}
            exp_annotations:
              summary: The cache of group a is declining stores, because too many of its blocks are pinned.

  - interval: 1m
    input_series:
      - {series: 'kvferry_handoffs_total{group="a", outcome="taken"}', values: 0+100x30}
      - {series: 'kvferry_handoffs_total{group="a", outcome="expired"}', values: 0+10x30}
      - {series: 'kvferry_handoffs_total{group="b", outcome="declined"}', values: 0+100x30}
      - {series: 'kvferry_handoffs_total{group="b", outcome="dropped"}', values: 0+1x30}
    alert_rule_test:
      - {eval_time: 5m, alertname: KvferryHandoffsLost}
      - eval_time: 20m
        alertname: KvferryHandoffsLost
        exp_alerts:
          - exp_labels: {severity: warning, group: a}
            exp_annotations: {summary: Over 5% of the handoffs offered by group a expire or are dropped.}

  - interval: 1m
    input_series:
      - {series: 'kvferry_object_store_healthy{group="a"}', values: 1x5 0x15}
      - {series: 'kvferry_object_store_healthy{group="b"}', values: 1x5 0 1x14}
    alert_rule_test:
      - {eval_time: 9m, alertname: KvferryObjectStoreFailing}
      - eval_time: 20m
        alertname: KvferryObjectStoreFailing
        exp_alerts:
          - exp_labels: {severity: warning, group: a}
            exp_annotations: {summary: Group a cannot use its object store. `kvferry status` says why.}
