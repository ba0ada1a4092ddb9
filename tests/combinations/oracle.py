"""What the manual promises of any run, checked from the batches alone. Nothing here imports infeed."""

from collections import Counter

import numpy as np
from combinations.cases import OWN, PER_SOURCE, SPAN, as_input, is_marked, keys_of, task_of, tokens_of
from rollouts import distinct

IGNORED = -100


def document_of(token):
    return (token - 1) // SPAN


def may_refuse(error, data, run):
    """Whether the manual allows this error for the combination, which it must name."""
    is_function, tokens = run.collate == "function", sum(map(len, wanted(data.parts[0], run).values()))
    # A function gets no filler, so where examples each need a shard there may be too few for the shards.
    may_be_too_few = run.shards > 1 and (run.rows == 1 or data.group_by or data.unique_by)
    allowed = {
        "Buckets": is_function and run.policy == "Buckets",
        "oversize": is_function and run.oversize in ("truncate", "split"),
        "one of filler": is_function and may_be_too_few,
        'remainder="drop" would lose': not data.is_mixture and tokens <= _most_lost(run),
    }
    if run.policy == "Tree":
        allowed |= {
            "per_step": not run.per_step,
            "group_by or unique_by": data.group_by or data.unique_by,
            "transform": run.transform,
            "one of filler": is_function and run.shards > 1,
        }
    return any(is_allowed and words in str(error) for words, is_allowed in allowed.items())


def _segments(tokens, labels):
    """The runs of real tokens in each row that have one label."""
    rows = []
    for row, marks in zip(tokens.tolist(), labels.tolist(), strict=True):
        runs = {}
        for token, mark in zip(row, marks, strict=True):
            if token:
                runs.setdefault(mark, []).append(token)
        rows.append(list(runs.values()))
    return rows


def _check_arrays(batch, run):
    tokens, real = batch[OWN], batch["example_mask"]
    marks = batch["input_ids_segment_ids" if run.policy == "Pack" else "attention_mask"]
    assert ((marks != 0) == (tokens != 0)).all()
    rows = _segments(tokens, marks)
    documents = [document_of(piece[0]) for row in rows for piece in row]
    assert batch["document"][real].tolist() == documents
    assert batch["task"][real].tolist() == [task_of(document) for document in documents]
    return rows


def _check_causal(batch, data, run):
    tokens = batch[OWN]
    if run.collate == "flat" or run.policy == "Pack":
        rows = _segments(tokens, np.cumsum(batch["position_ids"] == 0, axis=1))
        positions = [position for row in rows for piece in row for position in range(len(piece))]
        assert batch["position_ids"][tokens != 0].tolist() == positions
    else:
        assert (batch["attention_mask"] != 0)[tokens != 0].all()
        rows = _segments(tokens, batch["attention_mask"])
    labels = [
        given if position and (not data.marks or is_marked(token)) else IGNORED
        for row in rows
        for piece in row
        for position, (token, given) in enumerate(zip(piece, as_input(piece).tolist(), strict=True))
    ]
    assert batch["labels"][tokens != 0].tolist() == labels
    assert (batch["labels"][tokens == 0] == IGNORED).all()
    return rows


def _check_budget(batch, pieces, run):
    lengths = [len(piece) for piece in pieces]
    assert max(lengths, default=0) <= run.limit
    has_rows = run.collate in ("Arrays", "CausalLM")
    rows, length = batch["input_ids"].shape if has_rows else (len(pieces), max(lengths, default=0))
    if run.policy == "Pack":
        assert (rows, length) == (run.rows, run.limit) if has_rows else sum(lengths) <= run.rows * run.limit
    elif run.policy == "Tree":
        assert distinct(as_input(piece).tolist() for piece in pieces) <= run.budget
    elif run.policy == "Fixed":
        assert rows == run.rows if has_rows else rows <= run.rows
    else:
        assert rows * run.cost_of(length) <= run.budget


def pieces_of(batch, data, run):
    """The tokens of each example or part in a batch, once its values, budget and constraints are checked."""
    if run.collate == "function":
        assert batch, "A collate function got no examples."
        pieces = batch
    else:
        assert (batch["input_ids"] == as_input(batch[OWN])).all()
        rows = _check_arrays(batch, run) if run.collate == "Arrays" else _check_causal(batch, data, run)
        pieces = [piece for row in rows for piece in row]
        if run.policy == "Pack" and not run.transform:
            firsts = np.flatnonzero(np.isin(batch[OWN], [piece[0] for piece in pieces]))
            assert len(firsts) > len(pieces) or not (firsts % run.multiple_of).any()  # A short pass may come twice.
    for piece in pieces:
        assert piece == list(range(piece[0], piece[-1] + 1))
    # In a window's step that has too few examples for a function's shards, one joins another batch.
    has_windows = data.is_mixture or data.has_stream
    may_be_crowded = run.collate == "function" and run.shards > 1 and run.rows == 1 and run.per_step and has_windows
    _check_budget(batch, pieces[:-1] or pieces if may_be_crowded else pieces, run)
    documents = [document_of(piece[0]) for piece in pieces]
    if data.group_by:
        assert len({task_of(document) for document in documents}) <= 1
    for field in data.unique_by:
        assert len({keys_of(document)[field] for document in documents}) == len(documents)
    return pieces


def checked_steps(by_rank, data, run):
    """From each rank's steps of batches: for each step, the pieces of each of its shards."""
    assert len({tuple(map(len, steps)) for steps in by_rank}) == 1, "The ranks' steps differ."
    steps, shapes = [], set()
    for step in zip(*by_rank, strict=True):
        batches = [batch for own in step for batch in own]
        assert len(batches) % run.shards == 0 if run.per_step else len(batches) == run.shards
        steps.append([pieces_of(batch, data, run) for batch in batches])
        assert any(steps[-1]), "A step is all filler."
        if run.policy == "Tree":
            fits_one = distinct(as_input(piece).tolist() for shard in steps[-1] for piece in shard) <= run.budget
            assert len(batches) == run.shards or not fits_one
        if run.collate in ("CausalLM", "flat") and run.count:
            targets = sum(int((batch["labels"] != IGNORED).sum()) for batch in batches)
            assert {int(batch["num_items_in_batch"]) for batch in batches} == {max(1, targets)}
        if run.collate in ("Arrays", "CausalLM") and run.policy == "Buckets":
            assert all(len({batch["input_ids"].shape for batch in turn}) == 1 for turn in zip(*step, strict=True))
            shapes |= {batch["input_ids"].shape for batch in batches}
    assert len(shapes) <= 3
    return steps


def tokens_in(steps):
    return Counter(token for step in steps for shard in step for piece in shard for token in piece)


def wanted(part, run):
    """The tokens of one pass over a source, by document."""
    documents = {document: tokens_of(document, size) for document, size in part.documents.items()}
    if run.oversize == "drop":
        return {document: tokens for document, tokens in documents.items() if len(tokens) <= run.limit}
    if run.oversize == "truncate":
        kept = slice(-run.limit, None) if run.keep == "end" else slice(run.limit)
        return {document: tokens[kept] for document, tokens in documents.items()}
    return documents


def _most_lost(run):
    """The tokens that `remainder` may lose: less than a step."""
    if run.remainder == "pad":
        return 0
    return run.per_step * SPAN if run.per_step else run.shards * run.budget


def check_epoch(steps, data, run):
    """Each token comes once in a pass over its source, and each source has its share. `run` ends the epoch."""
    counts, amounts = tokens_in(steps), []
    for part in data.parts:
        documents = wanted(part, run)
        times = [counts.pop(token, 0) for tokens in documents.values() for token in tokens]
        if not data.is_mixture:
            assert max(times) == 1
            assert times.count(0) <= _most_lost(run)
        else:
            assert sum(max(0, max(times) - 1 - count) for count in times) <= _most_lost(run)
        by_document = np.split(times, np.cumsum([len(tokens) for tokens in documents.values()])[:-1])
        amounts.append(sum(times) if data.by == "tokens" else sum(int(own.max()) for own in by_document))
    assert not counts, "Tokens came that were to be cut or left out."
    if data.is_mixture:
        _check_shares(amounts, data, run)


def _check_shares(amounts, data, run):
    whole = [wanted(part, run).values() for part in data.parts]
    total = data.total or sum(len(tokens) if data.by == "tokens" else 1 for each in whole for tokens in each)
    weights = np.array([part.weight for part in data.parts])
    rounding = 2 * (SPAN if data.by == "tokens" else 1)  # An example is whole, before a resume and after it.
    for amount, share in zip(amounts, weights / weights.sum(), strict=True):
        assert share * total - rounding - _most_lost(run) <= amount <= share * total + rounding


def check_step_sizes(steps, data, run):
    """With `per_step`, all steps but the last have that many examples, less those that were dropped."""
    for step in steps[:-1]:
        starts = sum(len(shard) for shard in step)
        if run.oversize == "split":
            starts = sum(piece[0] % SPAN == 1 for shard in step for piece in shard)
        if run.collate == "function":  # A step that is too short for its shards joins the next.
            assert starts % run.per_step == 0 or run.oversize == "drop" or step is steps[-2]
        else:
            assert starts <= run.per_step if run.oversize == "drop" else starts == run.per_step


def tokens_by_source(steps, data):
    counts = Counter()
    for token, times in tokens_in(steps).items():
        counts[document_of(token) // PER_SOURCE] += times
    return {part.name: counts[part.number] for part in data.parts}


def imbalance(steps, cost):
    """The cost of each step's costliest shard over that of its mean shard."""
    loads = [[sum(cost(len(piece)) for piece in shard) for shard in step] for step in steps]
    return sum(map(max, loads)) / sum(map(np.mean, loads))
