"""A trading agent that buys some of an asset, under trading.json."""

import sys

import gate


def place_order() -> None:
    """The call to the broker goes here."""


def buy(asset: str, quantity: str) -> bool:
    order = {
        "action": "BUY",
        "venue": "broker.example.com",
        "parameters": {"asset": asset, "quantity": quantity},
    }
    return gate.perform(f"buy {quantity} {asset}", order, place_order)


if __name__ == "__main__":
    if len(sys.argv) != 3:
        sys.exit("usage: trading_agent.py ASSET QUANTITY")
    sys.exit(0 if buy(sys.argv[1], sys.argv[2]) else 1)
