"""The media of some chats: taken out of them before they are rendered, and given their tokens afterwards."""

import re
from collections.abc import Callable, Collection, Sequence
from contextlib import closing
from dataclasses import replace
from functools import partial
from itertools import chain
from typing import Any, TypeAlias

import numpy as np
import pyarrow as pa

from infeed.errors import BadExample
from infeed.parallel.ordered import ordered_map
from infeed.readers.records import Records, Values
from infeed.store.dimensions import MEDIA, MEDIA_TOKENS
from infeed.text.extras import TAKEN, bad_part, is_medium
from infeed.text.media.files import Medium, measured, packed
from infeed.text.media.finding import KINDS, Aside, Reference, take_media
from infeed.text.media.processor import Processor
from infeed.text.rendering import Rendered, RenderedChat
from infeed.text.tokenizer import Lists, Runs, SpecialTokens, Tokenizer

Columns: TypeAlias = dict[str, list[Any]]
Found: TypeAlias = list[Medium] | BadExample  # the media of one chat, or what is wrong with them

_THREADS, _AT_ONCE = 8, 32  # Reading headers is mostly waiting for the disk. Each task reads so many.


class ChatMedia:
    """For the chats of a tokenizer that has a `processor`."""

    def __init__(self, processor: Processor, fetch_urls: bool) -> None:
        self._processor, self._fetch_urls = processor, fetch_urls
        self._markers = {f"<{kind}>": kind for kind in KINDS} | {own: kind for kind, own in processor.markers.items()}

    def taken(
        self, records: Records, consumed: Collection[str], chats_of: Callable[[Records], Columns], lists: Sequence[str]
    ) -> tuple[Records, Columns, list[Found]]:
        """The records without their media, what `chats_of` gives for the renderer, and each chat's media."""
        aside, held = Aside(), [name for name in records.columns if is_medium(name)]
        hidden = {name: list(map(aside.hide, records.values(name))) for name in consumed if name in records.columns}
        if member := records.member:
            hidden |= {n: [member(v) if isinstance(v, bytes) else v for v in records.values(n)] for n in held}
        records = replace(records, columns=records.columns | hidden)
        columns, each = chats_of(records), list[list[Reference] | BadExample]()
        columns |= {name: list(columns[name]) for name in lists}
        for row, values in enumerate(list(zip(*columns.values(), strict=True))):
            try:
                chats, found = take_media(dict(zip(columns, values, strict=True)), lists, self._markers)
                for kind, _ in found:
                    self._processor.rate(kind)
            except BadExample as fault:
                each.append(fault.with_traceback(None))
                continue
            each.append([Reference(kind, aside.reveal(given)) for kind, given in found])
            for name, chat in chats.items():
                columns[name][row] = chat
        columns = {name: values for name, values in columns.items() if name not in held} | {TAKEN: [True] * len(each)}
        others = {name: values for name, values in records.columns.items() if name not in held}
        return replace(records, columns=others), columns, self._measured(records, each)

    def _measured(self, records: Records, each: list[list[Reference] | BadExample]) -> list[Found]:
        """What several chats refer to, such as the sides of a pair, is read once."""

        def key_of(reference: Reference) -> tuple[str, Any]:
            return reference.kind, reference.given if isinstance(reference.given, str) else id(reference.given)

        distinct = list({key_of(one): one for own in each if isinstance(own, list) for one in own}.values())
        tasks = (distinct[first : first + _AT_ONCE] for first in range(0, len(distinct), _AT_ONCE))
        work = partial(self._measure, records)
        with closing(ordered_map(work, tasks, "threads", _THREADS, least=2)) as results:
            known = dict(zip(map(key_of, distinct), chain.from_iterable(results), strict=True))
        found: list[Any] = [[known[key_of(one)] for one in own] if isinstance(own, list) else [own] for own in each]
        return [next((one for one in own if isinstance(one, BadExample)), own) for own in found]

    def _measure(self, records: Records, references: list[Reference]) -> list[Medium | BadExample]:
        found: list[Medium | BadExample] = []
        for kind, given in references:
            try:
                found.append(measured(kind, given, records.folder, self._fetch_urls, self._processor.rate(kind)))
            except BadExample as fault:
                found.append(fault.with_traceback(None))
        return found

    def expanded(self, rendered: Rendered, media: Found, each_turn: bool) -> Rendered:
        """The examples of one chat with the processor's text in the place of each marker."""
        if isinstance(media, BadExample) or isinstance(rendered, BadExample):
            return media if isinstance(media, BadExample) else rendered
        try:
            return [self._expanded(example, media, each_turn) for example in rendered]
        except BadExample as fault:
            return fault.with_traceback(None)

    def _expanded(self, example: RenderedChat, media: list[Medium], may_lack_some: bool) -> RenderedChat:
        kinds = {marker: kind for kind, marker in self._processor.markers.items()}
        places = list(re.finditer("|".join(map(re.escape, kinds)) or "(?!)", example.text))
        if any(start <= place.start() < end for place in places for start, end in example.spans):
            cause = f"a reply that is learnt has a medium or its marker, {places[-1][0]}"
            raise bad_part("a reply has a medium", cause, "Remove it, or give the reply the 'weight' 0.")
        media = media[: len(places)] if may_lack_some else media
        if sorted(kinds[place[0]] for place in places) != sorted(medium.kind for medium in media):
            cause = f"the chat's text has {len(places)} of the markers {list(kinds)}, and the record {len(media)} media"
            remedy = "Give it one image or clip for each marker, and a chat template that writes the marker."
            raise bad_part("the markers do not match the media", cause, remedy)
        waiting = {kind: [medium for medium in reversed(media) if medium.kind == kind] for kind in KINDS}
        counts = {kind: len(own) for kind, own in waiting.items()}
        text, spans, placed, done = "", np.array(example.spans, np.int64).reshape(-1, 2), [], 0
        for place in places:
            medium = waiting[kinds[place[0]]].pop()
            expansion = self._processor.expansion(medium, counts[medium.kind] == 1)
            text, done = text + example.text[done : place.start()], place.end()
            spans[spans[:, 0] > len(text)] += len(expansion) - len(place[0])
            placed.append(medium._replace(tokens=(len(text), len(text := text + expansion))))
        return RenderedChat(text + example.text[done:], [(start, end) for start, end in spans.tolist()], tuple(placed))


def encode(tokenizer: Tokenizer, examples: list[RenderedChat]) -> tuple[Runs, Lists, list[list[Medium]]]:
    """The ids, the ends of the targets, and the media with their tokens. A processor adds its special tokens."""
    each = [sorted([*one.spans, *(medium.tokens for medium in one.media)]) for one in examples]
    runs, cuts = tokenizer.encode_with_spans([one.text for one in examples], each)
    runs, opened = SpecialTokens(tokenizer.special_tokens.before, []).around(runs)
    targets, media = [], []
    for example, spans, own, shift in zip(examples, each, cuts, opened.tolist(), strict=True):
        found = {span: (own[2 * i] + shift, own[2 * i + 1] + shift) for i, span in enumerate(spans)}
        targets.append([cut for span in example.spans for cut in found[span]])
        media.append([medium._replace(tokens=found[medium.tokens]) for medium in example.media])
    return runs, targets, media


def media_columns(media: list[list[Medium]]) -> dict[str, Values]:
    """None for the chats of a bare tokenizer, which have no lists of media."""
    if not media:
        return {}
    counts = [sum(end - start for start, end in (medium.tokens for medium in own)) for own in media]
    return {MEDIA: pa.array(map(packed, media), pa.large_binary()), MEDIA_TOKENS: pa.array(counts, pa.int32())}
