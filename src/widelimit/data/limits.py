"""Sizes beyond which an input is more likely a mistake than a data set. docs/data.md states them."""

from widelimit._util.errors import ResourceError

MOST_PIXELS = 150_000_000
MOST_COLUMNS = 50_000
MOST_CATEGORIES = 10_000


def at_most(limit: int, count: int, things: str, subject: object, remedy: str) -> None:
    if count > limit:
        raise ResourceError(f"{subject} has {count:,} {things}, and the limit is {limit:,}. {remedy}")
