"""Steps of token sequences that have prefixes in common, as rollouts and agents' trajectories do."""

from functools import partial


def distinct(sequences):
    """The tokens, with each common prefix counted once."""
    root, count = {}, 0
    for sequence in sequences:
        node = root
        for token in sequence:
            count += token not in node
            node = node.setdefault(token, {})
    return count


def _tokens(rng, least, most):
    return rng.integers(1, 1000, rng.integers(least, most + 1)).tolist()


def groups(rng, count, prompt=(12, 120), reply=(2, 30), size=(8, 8), systems=1, system=0):
    """The pairs are the least and the most tokens, or rollouts in a group."""
    openings, sequences = [_tokens(rng, system, system) for _ in range(systems)], []
    while len(sequences) < count:
        start = openings[rng.integers(systems)] + _tokens(rng, *prompt)
        sequences += [start + _tokens(rng, *reply) for _ in range(rng.integers(size[0], size[1] + 1))]
    return sequences[:count]


def agents(rng, count):
    """Each turn of a task goes on from an earlier one."""
    system, sequences = _tokens(rng, 20, 20), []
    while len(sequences) < count:
        turns = [system + _tokens(rng, 6, 40)]
        for _ in range(30):
            turns.append((turns[rng.integers(len(turns) // 2, len(turns))] + _tokens(rng, 3, 30))[:256])
        sequences += turns
    return sequences[:count]


STEPS = {
    "equal groups": groups,
    "unequal groups": partial(groups, size=(1, 32)),
    "groups over the budget": partial(groups, prompt=(30, 60), size=(40, 100)),
    "a system prompt": partial(groups, prompt=(4, 30), system=60),
    "several system prompts": partial(groups, prompt=(4, 30), size=(1, 8), systems=10, system=60),
    "agents": agents,
    "duplicates": partial(groups, prompt=(30, 250), reply=(0, 0), size=(1, 8)),
    "nothing shared": partial(groups, prompt=(1, 256), reply=(0, 0), size=(1, 1)),
}
