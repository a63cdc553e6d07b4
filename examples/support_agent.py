"""A support agent that refunds each amount on its command line, under support.toml."""

import sys

import gate


def pay() -> None:
    """The call to the payment service goes here."""


def refund(amount: str) -> bool:
    action = {"action": "refund", "value": amount, "currency": "USD"}
    return gate.perform(f"refund {amount}", action, pay)


if __name__ == "__main__":
    if len(sys.argv) < 2:
        sys.exit("usage: support_agent.py AMOUNT...")
    results = [refund(amount) for amount in sys.argv[1:]]
    sys.exit(0 if all(results) else 1)
