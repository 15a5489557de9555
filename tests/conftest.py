from broker_fixture import broker, kafka_settings, own_broker  # noqa: F401
