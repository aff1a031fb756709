# A leader, two groups of two workers, Prometheus and Grafana. docs/operating.md is the guide.
name: kvferry

x-kvferry: &kvferry
  image: kvferry:local
  pull_policy: never
  depends_on:
    token: {condition: service_completed_successfully}
  environment: &environment
    KVFERRY_TOKEN_FILE: /run/kvferry/token
    KVFERRY_LEADER: leader:7420
    KVFERRY_METRICS: 0.0.0.0:7421
  volumes: [token:/run/kvferry:ro]
  cap_drop: [ALL]
  security_opt: [no-new-privileges:true]

x-daemon: &daemon
  <<: *kvferry
  restart: unless-stopped
  stop_grace_period: 12s
  healthcheck:
    test:
      - CMD
      - python
      - -Sc
      - >-
        import http.client as h; c = h.HTTPConnection('127.0.0.1', 7421);
        c.request('GET', '/readyz'); raise SystemExit(c.getresponse().status != 200)
    interval: 5s
    timeout: 5s
    start_period: 60s

x-worker: &worker
  <<: *daemon
  environment:
    <<: *environment
    KVFERRY_RANKS: 2
    KVFERRY_PEER_LISTEN: 0.0.0.0:7422
    KVFERRY_BLOCK_BYTES: 1MiB
    KVFERRY_SEGMENTS: 64
    KVFERRY_DEVICE_SIZE: 64MiB
    KVFERRY_HOST_SIZE: 128MiB
    KVFERRY_DISK_SIZE: 256MiB
    KVFERRY_DISK_DIR: /var/lib/kvferry
  volumes: [token:/run/kvferry:ro, disk:/var/lib/kvferry]

services:
  # This service builds the image, and writes the cluster's token to a volume. The token is
  # KVFERRY_TOKEN if that is set, and otherwise a random one that is kept across restarts.
  token:
    image: kvferry:local
    build:
      context: ..
      dockerfile: deploy/Dockerfile
      args:
        PYTHON_IMAGE: ${PYTHON_IMAGE:-python:3.11-slim}
    environment:
      KVFERRY_TOKEN: ${KVFERRY_TOKEN:-}
    volumes: [token:/run/kvferry]
    network_mode: none
    entrypoint:
      - python
      - -Sc
      - |
        import os, pathlib, secrets
        file, given = pathlib.Path('/run/kvferry/token'), os.environ['KVFERRY_TOKEN']
        if given or not file.exists():
            (new := file.with_suffix('.new')).write_text(given or secrets.token_hex(32))
            new.replace(file)

  leader:
    <<: *daemon
    command: [leader, --listen=0.0.0.0:7420]
    ports:
      - ${LEADER_HOST:-127.0.0.1}:${LEADER_PORT:-7420}:7420

  default-0:
    <<: *worker
    command: [worker, --group=default, --rank=0]
  default-1:
    <<: *worker
    command: [worker, --group=default, --rank=1]
  second-0:
    <<: *worker
    command: [worker, --group=second, --rank=0]
  second-1:
    <<: *worker
    command: [worker, --group=second, --rank=1]

  # Run the demo with: docker compose run --rm demo
  demo:
    <<: *kvferry
    profiles: [demo]
    command: [demo, --leader=leader:7420, --cache]
    depends_on:
      default-0: {condition: service_healthy}
      default-1: {condition: service_healthy}
      second-0: {condition: service_healthy}
      second-1: {condition: service_healthy}
      leader: {condition: service_healthy}

  # Generate traffic with: docker compose up --detach load
  load:
    <<: *kvferry
    profiles: [load]
    command: [load, --cache]

  prometheus:
    image: ${PROMETHEUS_IMAGE:-prom/prometheus:v3.5.0}
    command: [--config.file=/etc/prometheus/prometheus.yml, --storage.tsdb.path=/prometheus]
    restart: unless-stopped
    ports:
      - 127.0.0.1:${PROMETHEUS_PORT:-9090}:9090
    volumes:
      - ./prometheus:/etc/prometheus:ro
      - prometheus:/prometheus
    healthcheck:
      test: [CMD, promtool, query, instant, "http://127.0.0.1:9090", up]
      interval: 5s
      start_period: 60s

  # Anyone who can reach the port can view the dashboard. Logging in is disabled.
  grafana:
    image: ${GRAFANA_IMAGE:-grafana/grafana:12.1.0}
    restart: unless-stopped
    ports:
      - 127.0.0.1:${GRAFANA_PORT:-3000}:3000
    environment:
      GF_AUTH_ANONYMOUS_ENABLED: "true"
      GF_AUTH_BASIC_ENABLED: "false"
      GF_AUTH_DISABLE_LOGIN_FORM: "true"
      GF_SECURITY_DISABLE_INITIAL_ADMIN_CREATION: "true"
      GF_ANALYTICS_REPORTING_ENABLED: "false"
      GF_ANALYTICS_CHECK_FOR_UPDATES: "false"
      GF_DASHBOARDS_DEFAULT_HOME_DASHBOARD_PATH: /etc/grafana/dashboards/kvferry.json
    volumes:
      - ./grafana/provisioning:/etc/grafana/provisioning:ro
      - ./grafana/dashboards:/etc/grafana/dashboards:ro
      - grafana:/var/lib/grafana
    healthcheck:
      test: [CMD, wget, -q, -O, /dev/null, "http://127.0.0.1:3000/api/health"]
      interval: 5s
      start_period: 60s

volumes:
  token:
  disk:
  prometheus:
  grafana:
