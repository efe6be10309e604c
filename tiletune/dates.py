"""The date that chat templates insert."""

from datetime import date


def today() -> str:
    return date.today().strftime("%d %b %Y")
