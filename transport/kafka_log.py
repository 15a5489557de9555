"""What reaches our log from kafka-python's, whose debug lines hold passwords and whole pictures."""

import logging
import math
import time

from kafka.errors import (
    KafkaConnectionError,
    KafkaError,
    SaslAuthenticationFailedError,
    UnsupportedSaslMechanismError,
)

log = logging.getLogger(__name__)

_QUIET_SECONDS = 10.0
_LOGIN_ERRORS = (SaslAuthenticationFailedError, UnsupportedSaslMechanismError)
_CAUSES = (KafkaConnectionError, *_LOGIN_ERRORS)


class _Relay(logging.Handler):
    """Clients retry by themselves and log each failure. One line now and then tells of an outage."""

    def __init__(self) -> None:
        super().__init__(logging.ERROR)
        self.relayed_at = -math.inf
        # A client that cannot start raises a bare timeout, and logs the cause.
        self.connection_failure: KafkaError | None = None

    def emit(self, record: logging.LogRecord) -> None:
        for cause in record.args or ():
            # A broker hangs up after it refuses a login, and the refusal says more than the hang-up.
            if isinstance(cause, _CAUSES) and not self.login_refused:
                self.connection_failure = cause
        self.report(record.getMessage()[:300])

    @property
    def login_refused(self) -> bool:
        return isinstance(self.connection_failure, _LOGIN_ERRORS)

    def report(self, message: str) -> None:
        if time.monotonic() - self.relayed_at > _QUIET_SECONDS:
            self.relayed_at = time.monotonic()
            log.warning("Trouble with the Kafka broker; retrying: %s", message)


relay = _Relay()


def install() -> None:
    logger = logging.getLogger("kafka")
    logger.setLevel(logging.ERROR)
    logger.propagate = False
    logger.addHandler(relay)
