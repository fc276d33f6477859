# A server and three sites over gRPC with TLS and keys, and a job that trains on them.
# `make docker-demo` runs it. The run, with its report, lands in docker/out.
name: novalayer

x-image: &image
  image: novalayer:demo
  pull_policy: never
  working_dir: /demo
  init: true

x-site: &site
  <<: *image
  command: [novalayer, deploy, site, site, --local-port, "9094", --share-label-counts]
  restart: unless-stopped
  depends_on:
    superlink: { condition: service_healthy }
  healthcheck:
    test: [CMD, python, -c, "import socket; socket.create_connection(('127.0.0.1', 9094), 5)"]
    interval: 10s
    start_period: 60s

services:
  # Docker creates docker/out as root, so this one command has to run as root too.
  permissions:
    <<: *image
    build: { context: .., dockerfile: docker/Dockerfile }
    user: root
    command: [chmod, "1777", runs]
    network_mode: none
    restart: "no"
    volumes:
      - ./out:/demo/runs

  setup:
    <<: *image
    command: [sh, setup.sh]
    network_mode: none
    restart: "no"
    depends_on:
      permissions: { condition: service_completed_successfully }
    volumes:
      - server:/demo/server
      - site-a:/demo/sites/site-a
      - site-b:/demo/sites/site-b
      - site-c:/demo/sites/site-c

  superlink:
    <<: *image
    command: [novalayer, deploy, server, server]
    restart: unless-stopped
    depends_on:
      setup: { condition: service_completed_successfully }
    expose: ["9092"]
    volumes:
      - server:/demo/server
      - ./out:/demo/runs
    healthcheck:
      test: [CMD, novalayer, deploy, status, server]
      interval: 20s
      timeout: 60s
      start_period: 120s

  site-a:
    <<: *site
    volumes:
      - site-a:/demo/site

  site-b:
    <<: *site
    volumes:
      - site-b:/demo/site

  site-c:
    <<: *site
    volumes:
      - site-c:/demo/site

  job:
    <<: *image
    command: [novalayer, deploy, submit, server, --algorithm, flayer, --rounds, "${ROUNDS:-5}"]
    # The Control API listens on the server's loopback only.
    network_mode: service:superlink
    restart: "no"
    depends_on:
      superlink: { condition: service_healthy }
      site-a: { condition: service_healthy }
      site-b: { condition: service_healthy }
      site-c: { condition: service_healthy }
    volumes:
      - server:/demo/server
      - ./out:/demo/runs

volumes:
  server:
  site-a:
  site-b:
  site-c:
