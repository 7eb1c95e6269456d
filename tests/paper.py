"""A page as Chromium prints it."""

from itertools import combinations

import numpy as np
import pypdfium2

_MARGIN = 14 / 25.4 * 72  # in points
# Each card that fits on a sheet gets a mark in two corners, which takes no room.
_MARK_CARDS = """() => [...document.querySelectorAll(".card:not(.long), tr")].map((card, at) => {
    card.style.position = "relative";
    for (const [word, corner] of [["top", "top: 0; left: 0"], ["end", "bottom: 0; left: 50%"]]) {
        const mark = (card.lastElementChild.closest("td, th") ?? card).appendChild(document.createElement("span"));
        mark.textContent = `@${word}${at}@`;
        mark.style = `position: absolute; ${corner}; font: 9px/1 monospace; white-space: nowrap`;
    }
}).length"""


def squeezed(text):
    return "".join(text.replace("\u200b", "").split())  # Plotly puts spaces of no width around an exponent


def printed(page, paper):
    """The sheets' texts, without spaces. It fails if a card is split, or anything is cropped, covered or tiny."""
    labels = page.locator(".xtick text, .ytick text, .infolayer text").all_text_contents()
    cards = page.evaluate(_MARK_CARDS)
    document, sheets = pypdfium2.PdfDocument(page.pdf(format=paper)), []
    for sheet in document:
        text = sheet.get_textpage()
        sheets.append(squeezed(text.get_text_range()))
        boxes = np.array([text.get_charbox(at) for at in range(text.count_chars())])
        assert boxes[:, 2].max() <= sheet.get_width() - _MARGIN + 1
        digits = [box for at, box in enumerate(boxes) if text.get_text_range(at, 1) == "8"]
        assert all(max(right - left, top - bottom) > 4 for left, bottom, right, top in digits)  # of a 5.5-point font
    for at in range(cards):
        assert any(f"@top{at}@" in sheet and f"@end{at}@" in sheet for sheet in sheets), f"Card {at} is split."
    lost = [label for label in labels if squeezed(label) not in "".join(sheets)]
    assert not lost, lost
    return sheets


def overlapping(page, selector):
    """Whether the middles of any two of these texts are closer than their letters are high."""
    middles = page.eval_on_selector_all(
        selector,
        """all => all.map(one => [one.getBoundingClientRect(), parseFloat(getComputedStyle(one).fontSize)])
            .map(([box, size]) => [box.x + box.width / 2, box.y + box.height / 2, size])""",
    )
    axis = np.ptp(middles, axis=0)[:2].argmax()
    return any(abs(one[axis] - other[axis]) < 0.95 * one[2] for one, other in combinations(middles, 2))
