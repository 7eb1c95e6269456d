"""Short forms of users' names, which stay as distinct as the names are."""

import os
import re
from collections import Counter, defaultdict
from collections.abc import Iterable

_FEWEST_CHARACTERS = 8  # of a part that is searched again for where its names differ


def shortened(names: Iterable[object], most: int) -> dict[str, str]:
    """Each name's text, and a form of at most `most` characters. A number is added where that cannot tell two apart."""
    short = _telling(list(dict.fromkeys(map(str, names))), most)
    uses, numbers = Counter(short.values()), Counter[str]()
    for text, form in short.items():
        while text != form and uses[form] > 1 and short[text] in uses:
            numbers[form] += 1
            short[text] = f"{form} #{numbers[form]}"
    return short


def _telling(texts: list[str], most: int) -> dict[str, str]:
    """The middle goes. Texts that then look alike keep a little of their start, and go on from where they differ."""
    short, alike, kept = {}, defaultdict(list), most // 4
    for text in texts:
        short[text] = text if len(text) <= most else f"{text[: most // 2]}…{text[-((most - 1) // 2) :]}"
        alike[short[text]].append(text)
    for group in alike.values():
        if len(group) > 1 and most >= _FEWEST_CHARACTERS:
            shared = os.path.commonprefix(group)  # noqa: RUF071 - these are no paths
            start = len(re.sub(rf"[^\W_]{{0,{kept}}}\Z", "", shared))  # at a word, if one is near
            rests = _telling([text[start:] for text in group], most - kept - 1)
            short |= {text: f"{text[:kept]}…{rests[text[start:]]}" for text in group if len(text) > most}
    return short
