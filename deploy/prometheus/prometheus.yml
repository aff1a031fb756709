global:
  scrape_interval: 5s
  evaluation_interval: 5s

rule_files:
  - alerts.yml

scrape_configs:
  - job_name: kvferry-leader
    static_configs:
      - targets: [leader:7421]

  # The leader lists the workers that have joined, each with its group and rank.
  - job_name: kvferry-worker
    http_sd_configs:
      - url: http://leader:7421/workers
        refresh_interval: 5s
