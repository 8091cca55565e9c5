"""Write orders.jsonl: notes to a hardware shop, each with the record that a clerk would enter.

The templates and word lists are model-written. Run: python data/make_orders.py
"""

import json
import random
from pathlib import Path

EXAMPLES = 900
ITEMS = (
    "hinges", "door handles", "paint rollers", "ladders", "garden hoses", "buckets", "padlocks",
    "shelf brackets", "work gloves", "hand saws", "tape measures", "extension leads", "brooms",
    "tarpaulins", "flower pots", "lamp shades", "drawer knobs", "wall hooks", "watering cans",
    "tool boxes", "door mats", "curtain rods", "clamps", "trowels",
)  # fmt: skip
COLOURS = ("black", "white", "red", "green", "blue", "grey", "yellow", "brown", "orange")
PLACES = (
    "the bakery", "the north depot", "the library", "the boat yard", "the school gym", "the mill",
    "the station office", "the greenhouse", "the town hall", "the dairy", "the ferry terminal",
)  # fmt: skip
DAYS = ("Monday", "Tuesday", "Wednesday", "Thursday", "Friday", "Saturday")
NUMBERS = ("two", "three", "four", "five", "six", "seven", "eight", "nine", "ten", "eleven")
REQUESTS = (
    "Please send {count} {colour} {item} to {place} on {day}.",
    "We have run out of {item} at {place}. Could you bring {count} {colour} ones on {day}?",
    "For {day}: {item}, {count} of them, in {colour}. They go to {place}.",
    "Is {day} possible for {count} {item}? Make them {colour}, and leave them at {place}.",
    "The crew at {place} starts on {day} and needs {count} {item}, all {colour}.",
    "Same {colour} {item} as last time, but {count} will do. Drop them at {place} on {day}.",
    "On {day} someone will be at {place} to sign for {count} {colour} {item}.",
    "Put us down for {count} {item} in {colour}. The van can stop at {place} on {day}.",
)
OPENINGS = ("", "", "Good morning. ", "Hello again. ", "One more order. ", "Sorry to write late. ")
CLOSINGS = {
    True: (" Work stops without them.", " It is urgent.", " This cannot slip."),
    False: ("", " No rush.", " Thank you.", " A day later is fine too."),
}


def make_example(rng: random.Random) -> dict[str, str]:
    count, urgent = rng.randint(2, 40), rng.random() < 0.3
    item, colour, place, day = map(rng.choice, (ITEMS, COLOURS, PLACES, DAYS))
    spelled = NUMBERS[count - 2] if count - 2 < len(NUMBERS) else count
    request = rng.choice(REQUESTS).format(
        count=spelled, colour=colour, item=item, place=place, day=day
    )
    note = rng.choice(OPENINGS) + request + rng.choice(CLOSINGS[urgent])
    record = {
        "item": item,
        "colour": colour,
        "count": count,
        "to": place,
        "day": day,
        "urgent": urgent,
    }
    return {"prompt": f"Note: {note}\nRecord:", "completion": " " + json.dumps(record)}


if __name__ == "__main__":
    rng = random.Random(0)
    lines = (json.dumps(make_example(rng)) + "\n" for _ in range(EXAMPLES))
    Path(__file__).with_name("orders.jsonl").write_text("".join(lines))
