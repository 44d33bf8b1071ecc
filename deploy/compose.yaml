# Two gateways behind nginx, one worker and Valkey. See docs/deploy.md.
x-shared: &shared
  DUPLEX_STORE: redis://valkey:6379
  DUPLEX_WORKER_SECRET: ${DUPLEX_WORKER_SECRET:?choose a secret for the workers}

x-gateway: &gateway
  build: {context: .., args: {EXTRAS: ""}}
  depends_on: [valkey]
  stop_grace_period: 80s # For --drain-timeout, and then the last webhooks.
  environment:
    <<: *shared
    DUPLEX_API_KEY: ${DUPLEX_API_KEY:?choose a key for the clients}
    DUPLEX_ICE_PUBLIC_IP: ${PUBLIC_IP:-127.0.0.1}

services:
  valkey:
    image: valkey/valkey:8
    command: [valkey-server, --appendonly, "yes"]

  worker:
    build: {context: .., args: {EXTRAS: ""}}
    command: [worker, --model, echo, --host, 0.0.0.0, --slots, "4"]
    depends_on: [valkey]
    stop_grace_period: 70s
    environment: *shared

  gateway-1:
    <<: *gateway
    command: [serve, --host, 0.0.0.0, --ice-port-range, 40000-40049]
    ports: ["40000-40049:40000-40049/udp"]

  gateway-2:
    <<: *gateway
    command: [serve, --host, 0.0.0.0, --ice-port-range, 40050-40099]
    ports: ["40050-40099:40050-40099/udp"]

  nginx:
    image: nginx:stable
    depends_on: [gateway-1, gateway-2]
    ports: ["8000:8000"]
    volumes: ["./nginx.conf:/etc/nginx/conf.d/default.conf:ro"]
