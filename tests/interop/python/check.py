"""Assertions, and waits that end on a condition."""

import time
from collections.abc import Callable
from typing import TypeVar

# How long anything may take. Only a failing scenario waits this long.
PATIENCE_SECONDS = 120

T = TypeVar("T")


def equal(expected: object, actual: object, what: str) -> None:
    if expected != actual:
        raise AssertionError(f"{what}: expected {expected!r}, got {actual!r}")


def not_before(due: float, what: str) -> None:
    if (early := due - time.time()) > 0:
        raise AssertionError(f"{what} came {early:.3f} s early")


def fails(text: str, action: Callable[[], object]) -> None:
    """The action must raise an error that has this text."""
    try:
        result = action()
    except Exception as error:
        if text not in str(error):
            raise
    else:
        raise AssertionError(f"expected an error with {text!r}, got {result!r}")


def until(what: str, probe: Callable[[], T], good: Callable[[T], bool] = bool) -> T:
    """Returns the first value that is good. A probe that raises counts as not yet."""
    deadline = time.monotonic() + PATIENCE_SECONDS
    last: object
    while True:
        try:
            last = value = probe()
            if good(value):
                return value
        except Exception as error:
            last = error
        if time.monotonic() > deadline:
            raise AssertionError(f"gave up waiting for {what}; last saw {last!r}")
        time.sleep(0.25)


def until_equal(expected: object, probe: Callable[[], object], what: str) -> None:
    until(f"{what} to be {expected!r}", probe, lambda actual: actual == expected)
