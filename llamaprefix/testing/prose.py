"""Seeded filler text that reads like notes, for the demo and the benchmark."""

from __future__ import annotations

import random
from collections.abc import Callable

_THINGS = ("boiler", "garden", "invoice", "ladder", "roof", "server", "ticket", "van", "window")
_DEEDS = ("checked", "cleaned", "delayed", "measured", "moved", "ordered", "painted", "repaired")
_DAYS = ("Monday", "Tuesday", "Wednesday", "Thursday", "Friday", "Saturday", "Sunday")


def prose(seed: object, tokens: int, count: Callable[[str], int]) -> str:
    """Whole sentences, of about `tokens` tokens in all as `count` measures them."""
    rng = random.Random(repr(seed))
    sentences: list[str] = []
    while tokens > 0:
        thing, deed, day = (rng.choice(words) for words in (_THINGS, _DEEDS, _DAYS))
        sentences.append(f"Note {rng.randrange(100, 1000)}: the {thing} was {deed} on {day}.")
        tokens -= count(" " + sentences[-1])
    return " ".join(sentences)


# Tasks whose answer repeats most of the question, as when an assistant edits a file.
EDITS = (
    """Rename the variable `total` to `amount` in this function, and show the whole function.

```python
def invoice(items, tax_rate, discount=0.0):
    total = 0.0
    for item in items:
        if item.quantity <= 0:
            raise ValueError(f"bad quantity for {item.name}")
        total += item.price * item.quantity
    if discount:
        total -= total * discount
    tax = round(total * tax_rate, 2)
    return {"net": total, "tax": tax, "gross": total + tax}
```""",
    """Repeat this text exactly.

The workshop opens at nine on weekdays and at ten on Saturdays. Bicycles left for repair must be \
collected within two weeks, or we charge for storage. We replace chains, brake pads and tyres \
while you wait, but wheels take at least a day. Please remove bags, lights and bottles before you \
hand a bicycle over, because we cannot look after them. Every repair carries a guarantee of three \
months, and we will call you before doing any work that costs more than the estimate.""",
    """Change the port to 9090 in this JSON, and show the whole JSON.

```json
{
  "name": "inventory-service",
  "host": "127.0.0.1",
  "port": 8080,
  "database": {"engine": "postgres", "pool_size": 10, "timeout_seconds": 30},
  "logging": {"level": "warning", "format": "plain", "rotate_daily": true},
  "features": ["search", "export", "audit_trail", "notifications"]
}
```""",
    """Add type hints to this code, and show all of it.

```python
class Basket:
    def __init__(self, owner):
        self.owner = owner
        self.items = {}

    def add(self, name, quantity):
        self.items[name] = self.items.get(name, 0) + quantity

    def remove(self, name):
        if name not in self.items:
            raise KeyError(f"{name} is not in the basket")
        del self.items[name]
```""",
    """Correct the spelling in this text, and write it out again.

The ferry leaves the harbour at seven each morning and returns before dark. Passengers should \
arive twenty minutes early, since the ramp closes five minutes before departure. Cars must be \
booked in advance, but there is always room for people on foot. In winter the crossing is often \
cancelled becuase of high winds, and tickets are then refunded in full on the quay.""",
    """Replace `users` by `members` in this query, and show the whole query.

```sql
SELECT users.id, users.name, COUNT(orders.id) AS order_count, SUM(orders.total) AS spent
FROM users
LEFT JOIN orders ON orders.customer_id = users.id
WHERE users.created_at >= '2020-01-01' AND users.country IN ('NO', 'SE', 'DK')
GROUP BY users.id, users.name
HAVING COUNT(orders.id) > 3
ORDER BY spent DESC
LIMIT 50;
```""",
)
