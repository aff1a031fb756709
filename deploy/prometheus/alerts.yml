groups:
  - name: kvferry
    rules:
      - alert: KvferryLeaderDown
        expr: up{job="kvferry-leader"} == 0 or absent(up{job="kvferry-leader"})
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: The leader cannot be scraped; no transfer runs without it.

      - alert: KvferryNoLeaderElected
        expr: max(kvferry_leader_serving) == 0
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: Every leader is a standby. Their logs say why none can use the Lease.

      - alert: KvferryRankMissing
        expr: kvferry_group_ranks - kvferry_group_ranks_present > 0 unless kvferry_group_drained == 1
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: Group {{ $labels.group }} lacks {{ $value }} of its ranks, and refuses transfers.

      - alert: KvferryBytesDamaged
        # An outcome has no series until it first occurs, and increase() misses that first step.
        # The `unless` clause therefore also matches a series that is new.
        expr: >-
          sum(
            increase(kvferry_transfers_total{outcome="checksum_mismatch"}[15m]) > 0
            or (
              kvferry_transfers_total{outcome="checksum_mismatch"}
              unless kvferry_transfers_total{outcome="checksum_mismatch"} offset 15m
            )
          ) > 0
        labels: {severity: critical}
        annotations:
          summary: A checksum failed, and the damaged blocks were not served. Check the disks and the network.

      - alert: KvferryDiskLosingBlocks
        expr: increase(kvferry_worker_disk_blocks_lost_total[15m]) > 0
        labels: {severity: warning}
        annotations:
          summary: The disk of rank {{ $labels.rank }} of group {{ $labels.group }} has lost blocks.

      - alert: KvferryDiskHanging
        expr: kvferry_worker_disk_wait_seconds > 30
        labels: {severity: critical}
        annotations:
          summary: The disk of rank {{ $labels.rank }} of group {{ $labels.group }} does not answer.

      - alert: KvferryTransfersFailing
        expr: >-
          sum(rate(kvferry_transfers_total{outcome!~"ok|cancelled"}[5m]))
          / sum(rate(kvferry_transfers_total[5m])) > 0.05
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $value | humanizePercentage }} of transfers fail or are refused."

      - alert: KvferryTransfersUnsettled
        expr: kvferry_transfers_in_flight{state="unsettled"} > 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: Group {{ $labels.group }} has failed transfers whose blocks are still held by a lost process or by stuck I/O.

      - alert: KvferryTransfersSlow
        expr: >-
          histogram_quantile(0.99,
            sum by (route, le) (rate(kvferry_transfer_duration_seconds_bucket[5m]))) > 5
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: One transfer in a hundred on {{ $labels.route }} takes more than 5 s.

      - record: rank:kvferry_worker_transfer_duration_seconds:mean5m
        expr: >-
          sum by (group, rank) (rate(kvferry_worker_transfer_duration_seconds_sum[5m]))
          / sum by (group, rank) (rate(kvferry_worker_transfer_duration_seconds_count[5m]))

      - alert: KvferryRankLagging
        expr: >-
          rank:kvferry_worker_transfer_duration_seconds:mean5m > 0.01
          and rank:kvferry_worker_transfer_duration_seconds:mean5m
          > on (group) group_left 3 * min by (group) (rank:kvferry_worker_transfer_duration_seconds:mean5m)
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: Rank {{ $labels.rank }} of group {{ $labels.group }} takes over three times as long as the fastest.

      - alert: KvferryCacheDeclining
        expr: rate(kvferry_cache_declined_blocks_total[5m]) > 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: The cache of group {{ $labels.group }} is declining stores, because too many of its blocks are pinned.

      - alert: KvferryObjectStoreFailing
        expr: avg_over_time(kvferry_object_store_healthy[5m]) < 0.5
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: Group {{ $labels.group }} cannot use its object store. `kvferry status` says why.

      - alert: KvferryHandoffsLost
        expr: >-
          sum by (group) (rate(kvferry_handoffs_total{outcome=~"expired|dropped"}[5m]))
          > 0.05 * sum by (group) (rate(kvferry_handoffs_total[5m]))
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: Over 5% of the handoffs offered by group {{ $labels.group }} expire or are dropped.

      - alert: KvferryCallersTurnedAway
        expr: rate(kvferry_unauthenticated_calls_total[5m]) > 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: The leader keeps refusing calls that lack the right token.
