# Kafka, two workers, the scheduler, the console and a simulated camera. See docs/deploying.md.
name: normalworld

x-normalworld: &normalworld
  build: .
  init: true
  restart: unless-stopped
  # After SIGTERM a worker finishes the images in hand.
  stop_grace_period: 30s
  environment: &environment
    NORMALWORLD_BROKER: kafka:19092
    NORMALWORLD_STORE: /store
    NORMALWORLD_LOG_FORMAT: json
    # For the health check, and for a Prometheus on the same network. The port is not published.
    NORMALWORLD_METRICS_HOST: 0.0.0.0
    NORMALWORLD_METRICS_PORT: "9100"
    # These containers share cores, on which torch's threads must sleep rather than spin.
    OMP_WAIT_POLICY: PASSIVE
  volumes:
    - store:/store
    - cache:/cache
  depends_on:
    kafka:
      condition: service_healthy
  healthcheck:
    test: [CMD, python, -c, "import sys, urllib.request; urllib.request.urlopen(sys.argv[1])", "http://127.0.0.1:9100/readyz"]
    interval: 15s
    timeout: 5s
    start_period: 120s

services:
  kafka:
    image: apache/kafka:4.3.2
    restart: unless-stopped
    ports:
      - 127.0.0.1:9092:9092
    volumes:
      - kafka:/var/lib/kafka/data
    # Setting any KAFKA_* variable discards all of the image's own configuration.
    environment:
      KAFKA_NODE_ID: "1"
      KAFKA_PROCESS_ROLES: broker,controller
      KAFKA_LISTENERS: HOST://:9092,CONTAINERS://:19092,CONTROLLER://localhost:9093
      KAFKA_ADVERTISED_LISTENERS: HOST://127.0.0.1:9092,CONTAINERS://kafka:19092
      KAFKA_LISTENER_SECURITY_PROTOCOL_MAP: HOST:PLAINTEXT,CONTAINERS:PLAINTEXT,CONTROLLER:PLAINTEXT
      KAFKA_INTER_BROKER_LISTENER_NAME: CONTAINERS
      KAFKA_CONTROLLER_LISTENER_NAMES: CONTROLLER
      KAFKA_CONTROLLER_QUORUM_VOTERS: 1@localhost:9093
      KAFKA_LOG_DIRS: /var/lib/kafka/data
      KAFKA_OFFSETS_TOPIC_REPLICATION_FACTOR: "1"
      KAFKA_TRANSACTION_STATE_LOG_REPLICATION_FACTOR: "1"
      KAFKA_TRANSACTION_STATE_LOG_MIN_ISR: "1"
      KAFKA_SHARE_COORDINATOR_STATE_TOPIC_REPLICATION_FACTOR: "1"
      KAFKA_SHARE_COORDINATOR_STATE_TOPIC_MIN_ISR: "1"
      KAFKA_GROUP_INITIAL_REBALANCE_DELAY_MS: "0"
      # normalworld creates its topics, with their own limits and retention.
      KAFKA_AUTO_CREATE_TOPICS_ENABLE: "false"
      # 65 MiB: a picture of max_image_bytes, and its headers.
      KAFKA_MESSAGE_MAX_BYTES: "68157440"
      # 256 MiB each. The second keeps waiting requests within the broker's heap of 1 GB.
      KAFKA_SOCKET_REQUEST_MAX_BYTES: "268435456"
      KAFKA_QUEUED_MAX_REQUEST_BYTES: "268435456"
    healthcheck:
      test: [CMD, /opt/kafka/bin/kafka-topics.sh, --bootstrap-server, "kafka:19092", --list]
      interval: 15s
      timeout: 15s
      start_period: 60s

  worker:
    <<: *normalworld
    command: [worker]
    deploy:
      replicas: 2

  gpu-worker:
    <<: *normalworld
    profiles: [gpu]
    command: [worker, --device, cuda]
    deploy:
      resources:
        reservations:
          devices:
            - driver: nvidia
              count: 1
              capabilities: [gpu]

  producer:
    <<: *normalworld
    command: [simulate, demo]
    healthcheck:
      disable: true

  scheduler:
    <<: *normalworld
    command: [scheduler]

  console:
    <<: *normalworld
    command: [console]
    environment:
      <<: *environment
      NORMALWORLD_CONSOLE__HOST: 0.0.0.0
      NORMALWORLD_CONSOLE__TOKEN: ${NORMALWORLD_CONSOLE__TOKEN:?the console needs a token of 16 characters or more}
    ports:
      - 127.0.0.1:8080:8080

volumes:
  kafka:
  store:
  cache:
