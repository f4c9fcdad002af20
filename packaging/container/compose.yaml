# The daemon, and a client in a container of its own. Put your program in the client's place.
services:
  tensord:
    image: tensord
    build:
      context: ../..
      dockerfile: packaging/container/Containerfile
    restart: unless-stopped
    network_mode: none  # Remove this for network cameras or metrics.
    read_only: true
    cap_drop: [ALL]
    security_opt: [no-new-privileges]
    tmpfs: [/tmp]
    volumes:
      - sockets:/run/tensord
      - cache:/var/cache/tensord
      - state:/var/lib/tensord
      # - ./config:/etc/tensord:ro  # A folder with tensord.toml and the models that it serves.
    healthcheck:
      test: [CMD, tensord, status]
      interval: 30s
      start_period: 30s

  # A client needs the volume with the sockets, and the daemon's group. It can be any user, and needs no network.
  client:
    image: tensord
    command: [demo, --runtime-dir, /run/tensord]
    restart: on-failure  # It may start before the daemon listens.
    depends_on: [tensord]
    user: "65534:65534"
    group_add: ["10001"]
    network_mode: none
    volumes:
      - sockets:/run/tensord

volumes:
  sockets:
  cache:
  state:
