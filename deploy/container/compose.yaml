# A daemon, its keeper and two workers that share only the socket's folder: no network, IPC or model files.
#   MODELS=/srv/models CHECKPOINT=smollm2 docker compose -f deploy/container/compose.yaml up
name: tensord

x-confined: &confined
  network_mode: none
  read_only: true
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]

x-worker: &worker
  <<: *confined
  build: {context: ../.., dockerfile: deploy/container/Containerfile, target: worker}
  command: ["${CHECKPOINT:?set it to a checkpoint under MODELS}"]
  group_add: ["7400"]
  volumes: ["socket:/run/tensord:ro"]
  depends_on:
    daemon: {condition: service_healthy}

x-tensord: &tensord
  <<: *confined
  build: {context: ../.., dockerfile: deploy/container/Containerfile, target: daemon}
  restart: unless-stopped

services:
  # It holds the cache while the daemon restarts. To upgrade: docker compose up --no-deps --build daemon
  keeper:
    <<: *tensord
    entrypoint: [tensord-keeper]
    command: [/run/tensord/keeper.sock]
    volumes: ["socket:/run/tensord"]
  daemon:
    <<: *tensord
    command: [/models, --keeper, /run/tensord/keeper.sock]
    depends_on: [keeper]
    volumes:
      - socket:/run/tensord
      - "${MODELS:?set it to a folder of checkpoints that uid 7400 can read}:/models:ro"
    healthcheck:
      test: [CMD, tensorctl, stats]
      interval: 2s
      start_period: 1h
  worker-1: *worker
  worker-2: *worker

volumes:
  socket:
