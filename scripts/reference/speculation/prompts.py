"""What the models are asked."""

_SOURCE = '''"""A small inventory of a shop."""

import json
from dataclasses import asdict, dataclass


@dataclass
class Item:
    name: str
    price: float
    quantity: int = 0


class Inventory:
    def __init__(self):
        self.items = {}

    def add(self, name, price, quantity):
        if name in self.items:
            self.items[name].quantity += quantity
        else:
            self.items[name] = Item(name, price, quantity)

    def remove(self, name, quantity):
        item = self.items[name]
        if item.quantity < quantity:
            raise ValueError(f"only {item.quantity} of {name} are left")
        item.quantity -= quantity

    def total_value(self):
        return sum(item.price * item.quantity for item in self.items.values())

    def low_stock(self, threshold=5):
        return [item.name for item in self.items.values() if item.quantity < threshold]

    def save(self, path):
        with open(path, "w") as file:
            json.dump([asdict(item) for item in self.items.values()], file)

    def load(self, path):
        with open(path) as file:
            for entry in json.load(file):
                self.items[entry["name"]] = Item(**entry)


def main():
    inventory = Inventory()
    inventory.add("pencil", 0.5, 40)
    inventory.add("notebook", 2.25, 3)
    print("Total value:", inventory.total_value())
    print("Low stock:", inventory.low_stock())
'''

# SmolLM2-1.7B does this. The 135M model writes the whole file too, but with changes of its own in
# place of this one.
EDIT = (
    f"Here is a Python file:\n\n```python\n{_SOURCE}```\n\n"
    "Rename the class Inventory to Stock. Write the whole file again, with no other change."
)
# From here on the 135M model finishes the edit, and changes only two lines besides.
EDIT_BEGUN = f"```python\n{_SOURCE[: _SOURCE.index('class Inventory')]}class Stock:"

QUESTIONS = [
    "Why is the sky blue?",
    "Give me some tips for a first job interview.",
    "Write a short email that asks my landlord to repair the heating.",
    "What is the difference between a list and a tuple in Python?",
    "Tell me a short story about a lighthouse keeper.",
]
