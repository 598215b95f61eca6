"""Changes the metadata of real messages, repairs the checksums, and loads them with torch.

This reaches the binding and the Python code, which the libFuzzer targets do not. Anything but a
result or a gradwire.Error is a finding.
"""

import contextlib
import random
import warnings

import gradwire as gw
from support.specification import numbers, seal, sections_of, unseal

LIMITS = gw.Limits(tensor_bytes=1 << 24, ops=1000)
EDGES = [0, 1, 2, 127, 128, 2**31, 2**32 - 1, 2**40, 2**60 - 1, 2**63 - 2, 2**64 - 1]


def mutated(message, dice):
    metadata, data = unseal(message)
    sections = sections_of(metadata)
    for tag in dice.choices(list(sections), k=dice.choice([1, 1, 2, 3])):
        old = sections[tag]
        at, source = dice.randrange(len(old)), dice.randrange(len(old))
        new = dice.choice(
            [
                bytes([dice.randrange(24)]),
                bytes([old[at] ^ 1 << dice.randrange(8)]),
                bytes([(old[at] + dice.choice([1, -1])) % 256]),
                numbers(dice.choice(EDGES)),
                old[source : source + dice.randint(1, 4)],
            ]
        )
        sections[tag] = old[:at] + new + old[at + 1 :]
    return seal(b"".join(numbers(tag, len(part)) + part for tag, part in sections.items()), data)


def load_mutations(message, count, seed=0):
    """Returns how many of them loaded."""
    dice, loaded = random.Random(seed), 0
    warnings.simplefilter("ignore")
    for _ in range(count):
        wrong = mutated(message, dice)
        try:
            with contextlib.suppress(gw.Error):
                gw.loads(wrong, graph=False, limits=LIMITS)
                loaded += 1
        except Exception as error:
            error.add_note(f"The message: {wrong.hex()}")
            raise
    return loaded
