"""Runs over data whose tokens the defaults have changed since 0.1.0. Run by that, this wrote `fixtures/text_v2`.

Every word that is learnt occurs once in the data, so counting tokens shows what was handed out.
"""

import itertools
import json
import os
import shutil
import sys
from functools import cache
from pathlib import Path

import tokenizers
import transformers

import infeed
from infeed import Fixed, Loader, Pack

TEMPLATE = "{% for m in messages %}{{ m.role }} {{ m.content }} </s> {% endfor %}"
OTHERS = ["_", "</s>", "user", "assistant", "system"]  # the tokens that are not counted
SPLIT = Pack(8, rows=2, oversize="split")


@cache
def tokenizer(bare=False):
    vocabulary = {word: id for id, word in enumerate([*OTHERS, *(f"w{n}" for n in range(4200))])}
    backend = tokenizers.Tokenizer(tokenizers.models.WordLevel(vocabulary, "_"))
    backend.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    backend.add_special_tokens(["</s>"])
    wrapped = transformers.PreTrainedTokenizerFast(tokenizer_object=backend, eos_token="</s>", chat_template=TEMPLATE)
    return backend if bare else wrapped


def texts(first=0, count=40):
    """Some are just as long as a part, so that the end token adds one."""
    return [" ".join(f"w{25 * n + k}" for k in range(1 + 7 * n % 25)) for n in range(first, first + count)]


def chat(text, role="assistant", **more):
    turns = [("user", "_"), (role, "_ _"), ("user", "_"), ("assistant", text)]
    return [{"role": who, "content": said, **(more if said == "_ _" else {})} for who, said in turns]


ROWS = {
    "texts": [{"text": text} for text in texts()],
    "pairs": [{"prompt": "_ _ ", "response": text} for text in texts(40)],
    "background": [{"system": "_ _ _", "context": "user", "prompt": "assistant ", "response": t} for t in texts(80)],
    "switches": [{"messages": chat(text, train=False), "system_prompt": "_ _ _"} for text in texts()],
    "roles": [{"messages": chat(text, "ai")} for text in texts()],
    "questions": [{"question": "user", "chosen": f"_ {text}", "rejected": "_ _"} for text in texts()],
    "repeats": [{"prompt": "_ ", "chosen": f"_ {text}", "rejected": "_ _"} for text in texts()],
    "sides": [{"prompt": chat("_")[:3], "chosen": chat(t)[2:], "rejected": chat("_")[2:]} for t in texts()],
    "tags": [
        {"words": ["", *t.split()], "tags": [0] * (2 + t.count(" ")), "pos": [1] * (2 + t.count(" "))} for t in texts()
    ],
    "long": [{"text": f"w{n}" + " _" * 61} for n in range(4200)],  # One token more halves the length of a block.
}


def loaded(name, **options):
    return infeed.load(ROWS[name], **{"tokenizer": tokenizer(), **options})


def streamed(name, **options):
    return infeed.stream(ROWS[name], window=16, tokenizer=tokenizer(), **options)


def saved(name):
    Path(path := f"{name}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in ROWS[name]))
    return path


def prepared(name, **options):
    return infeed.load(infeed.prepare(saved(name), name, tokenizer=tokenizer(), **options))


def mixed(**sources):
    mixture = infeed.mix(sources, dict.fromkeys(sources, 1), total=80, by="examples")
    return Loader(mixture, SPLIT, collate=infeed.CausalLM())


# Each takes further options for `load`.
RUNS = {
    "texts": lambda **more: Loader(loaded("texts", **more), SPLIT),
    "file": lambda **more: Loader(infeed.load(saved("pairs"), tokenizer=tokenizer(), **more), SPLIT),
    "bare tokenizer": lambda **more: Loader(loaded("texts", tokenizer=tokenizer(bare=True), **more), SPLIT),
    "views": lambda **more: Loader(infeed.concat([loaded("texts", **more)[::-1], loaded("pairs", **more)]), SPLIT),
    "background": lambda **more: Loader(loaded("background", **more), SPLIT),
    "template": lambda **more: Loader(loaded("pairs", chat_template=TEMPLATE, **more), SPLIT),
    "switches": lambda **more: Loader(loaded("switches", **more), SPLIT),
    "roles": lambda **more: Loader(loaded("roles", **more), SPLIT),
    "questions": lambda **more: Loader(loaded("questions", **more), Fixed(2)),
    "repeats": lambda **more: Loader(loaded("repeats", **more), Fixed(2)),
    "sides": lambda **more: Loader(loaded("sides", **more), Fixed(2)),
    "tags": lambda **more: Loader(loaded("tags", **more), Fixed(2)),
    "stream of tags": lambda **more: Loader(streamed("tags", **more), Fixed(2)),
    "stream": lambda **more: Loader(streamed("background", **more), SPLIT),
    "blocks": lambda **more: Loader(loaded("background", **more), SPLIT, shuffle="blocks"),
    "other blocks": lambda **more: Loader(loaded("long", **more), Fixed(64), shuffle="blocks"),
    "mixture": lambda **more: mixed(a=loaded("texts", **more), b=loaded("background", **more)),
    "mixture with a stream": lambda **more: mixed(a=loaded("texts", **more), b=streamed("background", **more)),
    "prepared again": lambda **more: Loader(prepared("pairs", **more), SPLIT, shuffle="blocks"),
}


def words_in(batches):
    ids = (batch.get("input_ids", batch.get("chosen_ids")).ravel().tolist() for batch in batches)
    return [id for some in ids for id in some if id >= len(OTHERS)]


if __name__ == "__main__":
    os.chdir(sys.argv[1])
    os.environ["INFEED_CACHE"] = "cache"
    states = {}
    for name, make in RUNS.items():
        seen = sorted(words_in(itertools.islice(loader := make(), 5 if name == "other blocks" else 11)))
        runs = [list(run) for _, run in itertools.groupby(enumerate(seen), lambda pair: pair[1] - pair[0])]
        states[name] = {"state": loader.state_dict(), "seen": [[run[0][1], len(run)] for run in runs]}
    Path("states.json").write_text(json.dumps(states, separators=(",", ":")) + "\n")
    ROWS["switches"] = ROWS["switches"][:5]
    prepared("switches")
    for path in Path().glob("*.jsonl"):
        path.unlink()
    shutil.rmtree("cache")
