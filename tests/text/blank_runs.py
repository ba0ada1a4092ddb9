"""Runs over data with blank responses, which 0.1.0 learnt. Run by that, this wrote `fixtures/blank_states_v1.json`."""

import itertools
import json
import os
import sys
from pathlib import Path

from text.released_runs import SPLIT, chat, texts, tokenizer, words_in

import infeed
from infeed import Fixed, Loader

RESPONSES = ["" if number % 6 in (0, 3, 4) and number != 10 else text for number, text in enumerate(texts())]
ROWS = {
    "pairs": [{"prompt": "_ _ ", "response": text} for text in RESPONSES] + [{"prompt": "_", "response": None}],
    "chats": [{"messages": chat(text)} for text in RESPONSES],
    "sides": [{"prompt": "_ ", "chosen": text, "rejected": "_ _"} for text in RESPONSES],
    "others": [{"prompt": "_ ", "response": text} for text in texts(40)],
}


def loaded(name, **options):
    Path(path := f"{name}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in ROWS[name]))
    return infeed.load(path, tokenizer=tokenizer(), on_error="skip", **options)


def mixed(total=80):
    mixture = infeed.mix({"a": loaded("pairs"), "b": loaded("others")}, {"a": 1, "b": 1}, total=total, by="examples")
    return Loader(mixture, SPLIT)


def in_second_epoch(loader):
    loader.set_epoch(1)
    return loader


RUNS = {
    "pairs": lambda: Loader(loaded("pairs"), SPLIT),
    "list": lambda: Loader(infeed.load(ROWS["pairs"], tokenizer=tokenizer(), on_error="skip"), SPLIT),
    "chats": lambda: Loader(loaded("chats"), SPLIT),
    "sides": lambda: Loader(loaded("sides"), Fixed(2)),
    "joined": lambda: Loader(
        infeed.concat([infeed.load(ROWS["others"], tokenizer=tokenizer()), loaded("pairs")]), SPLIT
    ),
    "blocks": lambda: in_second_epoch(Loader(loaded("pairs"), SPLIT, shuffle="blocks")),
    "mixture": mixed,
    "view": lambda: Loader(loaded("pairs")[:20], SPLIT),
}

if __name__ == "__main__":
    os.chdir(sys.argv[1])
    os.environ["INFEED_CACHE"] = "cache"
    states = {}
    for name, make in RUNS.items():
        seen = sorted(words_in(itertools.islice(loader := make(), 8)))
        states[name] = {"state": loader.state_dict(), "seen": seen}
    Path("blank_states_v1.json").write_text(json.dumps(states, separators=(",", ":")) + "\n")
