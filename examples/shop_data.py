"""Write a made-up shop's logs to the current folder: events.csv, next-week.csv and items.csv.

Each customer buys mostly in one department. It needs only Python.
"""

import csv
import random
from datetime import datetime, timedelta
from pathlib import Path

DEPARTMENTS = ["books", "garden", "kitchen", "music", "sport", "toys"]
CUSTOMERS, ITEMS_PER_DEPARTMENT, PURCHASES = 400, 40, 6000
OPENING = datetime(2025, 1, 6)


def write(name, header, rows):
    with Path(name).open("w", newline="") as file:
        csv.writer(file).writerows([header, *rows])
    print(f"Wrote {len(rows):,} rows to {name}.")


random.seed(0)
items = [
    (f"{department}-{number}", department, random.randint(5, 60), random.choice([0, 3, 10, 25]))
    for department in DEPARTMENTS
    for number in range(ITEMS_PER_DEPARTMENT)
]
events = []
for second in sorted(random.sample(range(9 * 7 * 86_400), PURCHASES)):
    customer = random.randrange(CUSTOMERS)
    is_loyal = random.random() < 0.9
    department = DEPARTMENTS[customer % len(DEPARTMENTS)] if is_loyal else random.choice(DEPARTMENTS)
    number = int(ITEMS_PER_DEPARTMENT * random.random() ** 2)
    events.append((customer, f"{department}-{number}", OPENING + timedelta(seconds=second)))

today = OPENING + timedelta(weeks=8)
write("events.csv", ["user", "item", "time"], [event for event in events if event[2] < today])
write("next-week.csv", ["user", "item", "time"], [event for event in events if event[2] >= today])
write("items.csv", ["item", "department", "price", "stock"], items)
