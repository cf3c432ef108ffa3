# docker compose up                   two servers and the trainer, on the CPU
# docker compose --profile gpu up     one server and the trainer, with a GPU each
# docs/deployment.md has the variables.
name: liveloop

x-cpu: &cpu
  profiles: ["", cpu] # the empty name stands for "no profile was asked for"
  build: {context: ., target: cpu}

x-gpu: &gpu
  profiles: [gpu]
  build: {context: ., target: gpu}
  shm_size: 4gb

x-daemon: &daemon
  init: true
  restart: unless-stopped
  stop_grace_period: 60s # a server drains for up to 30 s
  depends_on:
    redis: {condition: service_healthy}
  environment:
    LIVELOOP_REDIS_URL: redis://:${REDIS_PASSWORD:?set it to letters and digits}@redis:6379
    LIVELOOP_API_KEY: ${LIVELOOP_API_KEY:?set it to the key that clients will send}
    LIVELOOP_ADMIN_KEY: ${LIVELOOP_ADMIN_KEY:?set it to the key that operators will send}
    LIVELOOP_REWARD_KEY:
    HF_TOKEN:

x-server: &server
  <<: *daemon
  command:
    - serve
    - /etc/liveloop/liveloop.toml
    - --dir=/var/lib/liveloop/state
    - --store=/var/lib/liveloop/store
    - --host=0.0.0.0
    - --port=8000
    - --grpc-port=50051
    - --log-format=json
  healthcheck:
    test: [CMD, python, -c, "import urllib.request as r; r.urlopen('http://127.0.0.1:8000/readyz')"]
    interval: 5s
    start_period: 30m # the first start downloads the model

x-trainer: &trainer
  <<: *daemon
  command:
    - train
    - /etc/liveloop/liveloop.toml
    - --dir=/var/lib/liveloop/state
    - --store=/var/lib/liveloop/store
    - --metrics-host=0.0.0.0
    - --metrics-port=9100
    - --log-format=json
  healthcheck:
    test: [CMD, python, -c, "import socket; socket.create_connection(('127.0.0.1', 9100))"]
    interval: 15s
    start_period: 5m

x-shared-volumes:
  - &config ${LIVELOOP_CONFIG_DIR:-./deploy/config}:/etc/liveloop:ro
  - &store store:/var/lib/liveloop/store
  - &models models:/var/lib/liveloop/models

x-balancer: &balancer
  image: traefik:v3.7
  restart: unless-stopped
  stop_grace_period: 60s
  ports:
    - ${PUBLISH_ON:-127.0.0.1}:8000:8000
    - ${PUBLISH_ON:-127.0.0.1}:50051:50051
  volumes:
    - ./deploy/balancer.yml:/etc/balancer.yml:ro
  healthcheck:
    test: [CMD, traefik, healthcheck]
    interval: 5s

x-balancer-settings: &balancer-settings
  TRAEFIK_PROVIDERS_FILE_FILENAME: /etc/balancer.yml
  TRAEFIK_ENTRYPOINTS_REST_ADDRESS: 0.0.0.0:8000
  TRAEFIK_ENTRYPOINTS_GRPC_ADDRESS: 0.0.0.0:50051
  TRAEFIK_ENTRYPOINTS_TRAEFIK_ADDRESS: 127.0.0.1:8082
  # An upload of weights, or a stream of steps, may go on for longer than the default minute.
  TRAEFIK_ENTRYPOINTS_REST_TRANSPORT_RESPONDINGTIMEOUTS_READTIMEOUT: "0"
  TRAEFIK_ENTRYPOINTS_GRPC_TRANSPORT_RESPONDINGTIMEOUTS_READTIMEOUT: "0"
  TRAEFIK_ENTRYPOINTS_REST_TRANSPORT_LIFECYCLE_GRACETIMEOUT: 35s
  TRAEFIK_ENTRYPOINTS_GRPC_TRANSPORT_LIFECYCLE_GRACETIMEOUT: 35s
  TRAEFIK_PING: "true"
  TRAEFIK_GLOBAL_CHECKNEWVERSION: "false"
  TRAEFIK_GLOBAL_SENDANONYMOUSUSAGE: "false"

services:
  redis:
    image: valkey/valkey:9.1
    restart: unless-stopped
    command:
      [
        valkey-server,
        --bind, 0.0.0.0,
        --port, "6379",
        --requirepass, "${REDIS_PASSWORD}",
        --dir, /data,
        --appendonly, "yes",
        --appendfsync, always,
        --save, "",
        --maxmemory, "${REDIS_MAXMEMORY:-6gb}",
        --maxmemory-policy, noeviction,
      ]
    environment:
      REDISCLI_AUTH: ${REDIS_PASSWORD}
    volumes: [redis:/data]
    healthcheck:
      test: [CMD, valkey-cli, -e, -h, 127.0.0.1, -p, "6379", ping]
      interval: 2s
      start_period: 5m

  # Each server has a volume of its own, for its spool.
  server-1:
    <<: [*server, *cpu]
    volumes: [*config, *store, *models, state-1:/var/lib/liveloop/state]
  server-2:
    <<: [*server, *cpu]
    volumes: [*config, *store, *models, state-2:/var/lib/liveloop/state]
  trainer:
    <<: [*trainer, *cpu]
    volumes: [*config, *store, *models]
  balancer:
    <<: *balancer
    profiles: ["", cpu]
    environment: {<<: *balancer-settings, SERVERS: server-1 server-2}
    depends_on: [server-1, server-2] # so that it stops first

  server-gpu:
    <<: [*server, *gpu]
    volumes: [*config, *store, *models, state-1:/var/lib/liveloop/state]
    deploy:
      resources:
        reservations:
          devices: [{driver: nvidia, device_ids: ["${SERVER_GPU:-0}"], capabilities: [gpu]}]
  trainer-gpu:
    <<: [*trainer, *gpu]
    volumes: [*config, *store, *models]
    deploy:
      resources:
        reservations:
          devices: [{driver: nvidia, device_ids: ["${TRAINER_GPU:-1}"], capabilities: [gpu]}]
  balancer-gpu:
    <<: *balancer
    profiles: [gpu]
    environment: {<<: *balancer-settings, SERVERS: server-gpu}
    depends_on: [server-gpu]

volumes:
  redis:
  store:
  models:
  state-1:
  state-2:
