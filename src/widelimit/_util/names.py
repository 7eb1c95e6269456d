"""Short forms of users' names, which stay as distinct as the names are."""

import os
import re
from collections import Counter, defaultdict
from collections.abc import Iterable

_FEWEST_CHARACTERS = 8  # of a part that is searched again for where its names differ


def shortened(names: Iterable[object], most: int) -> dict[str, str]:
    """Each name's text, and a form of at most `most` characters. A number is added where that cannot tell two apart."""
    short = _telling(list(dict.fromkeys(map(str, names))), most)
    short |= _middles_of_alike(short, most)
    uses, numbers = Counter(short.values()), Counter[str]()
    for text, form in short.items():
        while text != form and uses[form] > 1 and short[text] in uses:
            numbers[form] += 1
            short[text] = f"{form} #{numbers[form]}"
    return short


def _middles_of_alike(short: dict[str, str], most: int) -> dict[str, str]:
    """Names that differ in two places may still look alike. All that start like them then lose what they share."""
    families, kept, found = defaultdict(list), most // 4, dict[str, str]()
    for text in short:
        if len(text) > most >= _FEWEST_CHARACTERS:
            families[text[:kept]].append(text)
    for head, family in families.items():
        if len({short[text] for text in family}) < len(family):
            start, end = _shared_start(family, kept), _shared_start([text[::-1] for text in family], kept)
            middles = {text: text[start : len(text) - end] for text in family}
            forms = _telling(list(middles.values()), most - kept - 2)
            if len(set(forms.values())) == len(family):
                found |= {text: f"{head}…{forms[middle]}{'…' * bool(end)}" for text, middle in middles.items()}
    return found


def _shared_start(texts: list[str], reach: int) -> int:
    """Its length, back to the start of a word if one is within `reach`."""
    shared = os.path.commonprefix(texts)  # noqa: RUF071 - these are no paths
    return len(re.sub(rf"[^\W_]{{0,{reach}}}\Z", "", shared))


def _telling(texts: list[str], most: int) -> dict[str, str]:
    """The middle goes. Texts that then look alike keep a little of their start, and go on from where they differ."""
    short, alike, kept = {}, defaultdict(list), most // 4
    for text in texts:
        short[text] = text if len(text) <= most else f"{text[: most // 2]}…{text[-((most - 1) // 2) :]}"
        alike[short[text]].append(text)
    for group in alike.values():
        if len(group) > 1 and most >= _FEWEST_CHARACTERS:
            start = _shared_start(group, kept)
            rests = _telling([text[start:] for text in group], most - kept - 1)
            short |= {text: f"{text[:kept]}…{rests[text[start:]]}" for text in group if len(text) > most}
    return short
