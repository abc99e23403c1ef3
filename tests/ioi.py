"""Prompts for indirect object identification, whose circuit in GPT-2 is known."""

import random

NAMES = ["Mary", "John", "Tom", "Anna", "Paul", "Kate", "Mark", "Lucy", "Dan", "Amy", "Sam", "Rose", "Jack", "Alice"]
PLACES = ["store", "park", "school", "beach", "office", "market"]
THINGS = ["book", "ball", "drink", "ring", "letter", "key"]
# The heads of Wang and others (2022), "Interpretability in the Wild", figure 2.
CIRCUIT = {
    *[(9, 9), (9, 6), (10, 0), (10, 7), (11, 10)],
    *[(9, 0), (9, 7), (10, 1), (10, 2), (10, 6), (10, 10), (11, 2), (11, 9)],
    *[(7, 3), (7, 9), (8, 6), (8, 10), (5, 5), (5, 8), (5, 9), (6, 9), (0, 1), (0, 10), (3, 0), (2, 2), (4, 11)],
}


def pairs(model, n, seed=0):
    """Token ids of 15-token prompts that differ in who gives, and the answer to each."""
    rng, made, answers = random.Random(seed), [], []
    for number in range(n):
        first, second = rng.sample(NAMES, 2)
        story = f"When {first} and {second} went to the {rng.choice(PLACES)}, {{}} gave a {rng.choice(THINGS)} to"
        givers = (first, second) if number % 2 else (second, first)
        made.append(tuple(model.to_tokens(story.format(giver), prepend_bos=True)[0] for giver in givers))
        answers.append((f" {givers[1]}", f" {givers[0]}"))
    return made, answers
