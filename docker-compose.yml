# See docs/server.md for usage.
name: lexome

# Access to Ray's ports allows code execution, so they require a token, use an internal network, and are not published.
x-ray: &ray
  profiles: [cluster]
  build: { context: ., args: { EXTRAS: "[ray]" } }
  entrypoint: [ray, start, --block]
  environment: &ray-variables
    RAY_AUTH_MODE: token
    RAY_AUTH_TOKEN: ${RAY_AUTH_TOKEN:-}
    RAY_USAGE_STATS_ENABLED: "0"
  healthcheck:
    test: [CMD-SHELL, ls /tmp/ray/session_latest/sockets/raylet*]
    interval: 5s
    start_period: 1m
  init: true
  networks: [ray]
  restart: unless-stopped
  shm_size: 2gb

services:
  server:
    build: .
    environment: &tokens
      LEXOME_TOKEN: &token ${LEXOME_TOKEN:?set LEXOME_TOKEN to a secret of at least 16 characters}
      LEXOME_READ_TOKEN: # passed only if it is set, because the server rejects an empty token
    ports:
      - 127.0.0.1:50051:50051
    volumes:
      - data:/data
    healthcheck: &server-healthcheck
      test: [CMD, lexome, health, --data, /data] # through the private socket, which also works with TLS
      interval: 10s
      timeout: 15s
      start_period: 15m # recovery may replay ten minutes of learning
    stop_grace_period: 5m # to save the models. A kill loses no events, but the next start replays the log
    restart: unless-stopped

  feeder:
    build: .
    # With --resume, a second run learns no event twice. Files are identified by path, so each gets its own mount path.
    command: [learn, "/events/${LEXOME_EVENTS:-./examples/animals.tab}", --model, example, --eta, "0.01", --resume]
    environment:
      LEXOME_SERVER: server:50051
      LEXOME_TOKEN: *token
      LEXOME_ALLOW_CLEARTEXT_TOKEN: "1" # the token crosses only this project's Docker network, without TLS
    volumes:
      - ${LEXOME_EVENTS:-./examples/animals.tab}:/events/${LEXOME_EVENTS:-./examples/animals.tab}:ro
    healthcheck:
      disable: true
    depends_on:
      server:
        condition: service_healthy

  prometheus:
    profiles: [metrics]
    image: prom/prometheus:v3.5.0
    ports:
      - 127.0.0.1:9090:9090
    volumes:
      - ./deploy/prometheus.yml:/etc/prometheus/prometheus.yml:ro
    secrets: [read_token]
    depends_on: [server]

  ray-head:
    <<: *ray
    command: [--head, --port=6379, --include-dashboard=false, --num-cpus=0, --object-store-memory=100000000]

  ray-node:
    <<: *ray
    command: [--address=ray-head:6379, --object-store-memory=1000000000]
    deploy:
      replicas: ${LEXOME_SHARDS:-2}
    mem_limit: ${LEXOME_NODE_MEMORY:-8g}
    depends_on:
      ray-head:
        condition: service_healthy

  # The server also joins as a Ray node, with no CPUs, so that no shard is scheduled on it.
  cluster:
    <<: *ray
    entrypoint: [sh, -c]
    command:
      - >-
        ray start --address=ray-head:6379 --num-cpus=0 --object-store-memory=1000000000 &&
        exec lexome serve --data /data --listen 0.0.0.0:50051 --ray ray-head:6379 --shards ${LEXOME_SHARDS:-2}
    environment:
      <<: [*tokens, *ray-variables]
    healthcheck: *server-healthcheck
    networks: [default, ray]
    ports:
      - 127.0.0.1:50052:50051
    volumes:
      - cluster-data:/data
    stop_grace_period: 15m
    depends_on:
      ray-node:
        condition: service_healthy

networks:
  ray:
    internal: true

secrets:
  read_token:
    environment: LEXOME_READ_TOKEN

volumes:
  data:
  cluster-data:
