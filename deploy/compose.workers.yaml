# Adds this machine's workers, as one group, to a leader that runs elsewhere:
#
#   KVFERRY_LEADER=HOST:7420 KVFERRY_TOKEN=... KVFERRY_GROUP=NAME docker compose -f compose.workers.yaml up
name: kvferry-workers

services:
  workers:
    image: kvferry:local
    build:
      context: ..
      dockerfile: deploy/Dockerfile
      args:
        PYTHON_IMAGE: ${PYTHON_IMAGE:-python:3.11-slim}
    command: [up]
    environment:
      KVFERRY_LEADER: ${KVFERRY_LEADER:?give the leader's HOST:PORT}
      KVFERRY_TOKEN: ${KVFERRY_TOKEN:?give the cluster's token}
      KVFERRY_GROUP: ${KVFERRY_GROUP:?give a name for this machine's group}
      KVFERRY_RANKS: ${KVFERRY_RANKS:-2}
      KVFERRY_BLOCK_BYTES: ${KVFERRY_BLOCK_BYTES:-1MiB}
      KVFERRY_SEGMENTS: ${KVFERRY_SEGMENTS:-64}
      KVFERRY_DEVICE_SIZE: ${KVFERRY_DEVICE_SIZE:-64MiB}
      KVFERRY_HOST_SIZE: ${KVFERRY_HOST_SIZE:-128MiB}
      KVFERRY_DISK_SIZE: ${KVFERRY_DISK_SIZE:-256MiB}
      KVFERRY_DISK_DIR: /var/lib/kvferry
      KVFERRY_MODEL_ID: ${KVFERRY_MODEL_ID:-}
      # Set this to an address such as 0.0.0.0:7441 to let other groups pull blocks from this one.
      # Rank 0 uses that port, and each later rank uses the next.
      KVFERRY_PEER_LISTEN: ${KVFERRY_PEER_LISTEN:-}
      # Set METRICS_HOST to 0.0.0.0 to let Prometheus scrape the workers from another machine.
      # Rank 0 uses METRICS_PORT, and each later rank uses the next port.
      KVFERRY_WORKER_METRICS: ${METRICS_HOST:-127.0.0.1}:${METRICS_PORT:-7431}
    # The leader gives Prometheus the address that it sees a worker at. With the host's network,
    # Prometheus can reach that address.
    network_mode: host
    volumes: [disk:/var/lib/kvferry]
    cap_drop: [ALL]
    security_opt: [no-new-privileges:true]
    restart: unless-stopped
    stop_grace_period: 12s
    healthcheck:
      test:
        - CMD
        - python
        - -Sc
        - >-
          import http.client as h; c = h.HTTPConnection('127.0.0.1', ${METRICS_PORT:-7431});
          c.request('GET', '/readyz'); raise SystemExit(c.getresponse().status != 200)
      interval: 5s
      timeout: 5s
      start_period: 60s

volumes:
  disk:
