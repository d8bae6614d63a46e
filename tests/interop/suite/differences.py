"""The scenarios that Apache RocketMQ 4.9.4 is known to fail, and why. They are marked only here."""

_ONE_TABLE = "4.9.4 filters every member's pulls by one subscription for the whole group"

# Keyed by `scenario`, or by `client/scenario` where only one client is affected.
_APACHE_FAILS = {
    # What 4.9.4 lacks.
    "java5/lite-pull": "4.9.4 lacks request 361, which the 5.x lite pull consumer sends",
    "java5/lite-pull-seek": "4.9.4 lacks request 361, which the 5.x lite pull consumer sends",
    "java5/trace-consumer": "4.9.4 stores no MSG_REGION, and a 5.x consumer then drops its trace",
    "mqadmin5/reset-offline": "4.9.4 lacks request 351, which 5.x's consumerProgress sends",
    "mqadmin5/reset-online": "4.9.4 lacks request 351, which 5.x's consumerProgress sends",
    "mqadmin5/monitoring": "4.9.4 lacks request 351, and 5.x's monitor then skips the group",
    "mqadmin5/exports": "4.9.4 misspells getTransferredTps, which 5.x's exportMetrics needs",
    "timers": "4.9.4 delivers messages with 5.x timer properties at once",
    "only-five-lists": "4.9.4 lacks requests 18 and 225",
    "only-five-broker-assigns-queues": "4.9.4 lacks request 400",
    "only-five-consume-mode": "4.9.4 lacks POP",
    "only-five-reset-one-queue": "4.9.4 cannot reset one queue",
    # Where Corestage differs on purpose.
    "held-messages-show-in-system-topics": "4.9.4 keeps delivered messages in its system topics",
    "path-is-not-tunable": "4.9.4 lets a request set any config key",
    "java5/batch-keeps-unique-keys": "4.9.4 gives every entry the unique key of the whole batch",
    "query-compares-real-key": "4.9.4 compares only the hash of a key",
    "resend-gets-every-retry": "4.9.4 makes a consumer's own resend a dead letter one retry early",
    "shared-client-id": "4.9.4 gives consumers with one id the same queues, and nobody the rest",
    "subscription-changes-in-place": _ONE_TABLE,
    "subscription-outlives-visitor": _ONE_TABLE,
    "subscription-rolls-by-sql": _ONE_TABLE,
    "subscription-rolls-by-tag": _ONE_TABLE,
    "slave-is-strict": "4.9.4 clones offsets on a slave, and waits for no slave if WAIT is false",
    "sql-pull-syntax-error": "4.9.4 sends every message to a pull whose SQL92 does not compile",
    "topic-made-again": "4.9.4 starts the new topic at offset 0, and running consumers skip it",
    "transaction-first-verdict-is-final": "4.9.4 delivers on every commit, even after a rollback",
    "transaction-waits-for-producer": "4.9.4 counts a check even when no producer is there to ask",
}


def why_apache_fails(client: str, scenario: str) -> str | None:
    return _APACHE_FAILS.get(f"{client}/{scenario}") or _APACHE_FAILS.get(scenario)
