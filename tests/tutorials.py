"""Follows a tutorial as its reader would. As a program, it draws the figures of those that are named, or of all."""

import io
import re
import shlex
import subprocess
import sys
import tempfile
from contextlib import chdir, redirect_stdout
from dataclasses import dataclass, field
from pathlib import Path
from unittest import mock

from browser import chromium
from PIL import Image
from plotly.graph_objects import Figure
from typer.testing import CliRunner

from widelimit.cli.app import app

FOLDER = Path(__file__).resolve().parent.parent / "docs/tutorials"
PAGES = {page.stem: page for page in sorted(FOLDER.glob("*.md"))}
PART = re.compile(r"^```(\w*)\n(.*?)^```$|^!\[[^\]]+\]\((.*?)\)$", re.MULTILINE | re.DOTALL)
NUMBER = re.compile(r"((?:± |-)?\d+(?:,\d{3})*(?:\.\d+)?%?)")
REPORT_VIEW = {"width": 900, "height": 830}


@dataclass
class Reading:
    variables: dict = field(default_factory=dict)
    outputs: list = field(default_factory=list)  # pairs of what the page shows and what was printed
    pictures: dict = field(default_factory=dict)  # by file name, a figure or the path of a report


def follow(page):
    """In the current folder. A text fence shows what the fence before it printed, and a picture what that made."""
    reading, printed, made = Reading(), "", []
    for language, code, picture in PART.findall(page.read_text(encoding="utf-8")):
        if picture:
            reading.pictures[picture] = made.pop(0)
        elif language == "text":
            reading.outputs.append((code, printed))
        elif language == "sh":
            printed = "".join(map(_shell, code.splitlines()))
            made = [Path(name).resolve() for name in re.findall(r"--report (\S+)", code)]
        else:
            assert language == "python", f"{page.name} has a fence of {language!r}, which nothing checks."
            printed, made = _python(compile(code, page.name, "exec"), reading.variables)
    return reading


def _shell(line):
    program, *arguments = shlex.split(line)
    if program != "widelimit":
        return subprocess.run([program, *arguments], capture_output=True, encoding="utf-8", check=True).stdout
    result = CliRunner().invoke(app, arguments, catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return result.output


def _python(code, variables):
    shown = []
    with mock.patch.object(Figure, "show", lambda figure: shown.append(figure)), redirect_stdout(io.StringIO()) as out:
        exec(code, variables)
    return out.getvalue(), shown


def agrees(shown, printed):
    """Whether the words are the same and the numbers close. `...` stands for any text."""
    pieces = NUMBER.split(" ".join(shown.split()))
    words = [".*?".join(map(re.escape, re.split(r" ?\.\.\. ?", piece))) for piece in pieces[::2]]
    found = re.fullmatch(NUMBER.pattern.join(words), " ".join(printed.split()))
    return bool(found) and all(map(_close, pieces[1::2], found.groups()))


def _close(shown, printed):
    """Another machine rounds otherwise, which can turn a few predictions or move the end of a search."""
    a, b = (float(number.replace(",", "").strip("± %")) for number in (shown, printed))
    if shown.startswith("±"):  # it follows the number of mistakes, which may be few
        return a / 2 <= b <= 2 * a
    if shown.endswith("%"):
        return abs(a - b) <= min(5, a / 5)
    decimals = len(shown.partition(".")[2])
    return abs(a - b) <= max(0.05 * abs(a), 2.5 * 10.0**-decimals) if decimals else a == b


def draw(browser, picture, path):
    page = browser.new_page(viewport=REPORT_VIEW)
    if isinstance(picture, Path):
        page.goto(picture.as_uri(), wait_until="networkidle")
        taken = page.screenshot()
    else:
        size = {"default_width": "720px", "default_height": f"{picture.layout.height or 380}px"}
        page.set_content(picture.to_html(config={"staticPlot": True}, **size), wait_until="networkidle")
        taken = page.locator(".js-plotly-plot").screenshot()
    page.close()
    Image.open(io.BytesIO(taken)).convert("RGB").quantize(method=Image.Quantize.MAXCOVERAGE).save(path, optimize=True)


if __name__ == "__main__":
    for name in sys.argv[1:] or PAGES:
        with tempfile.TemporaryDirectory() as folder, chdir(folder):
            pictures = follow(PAGES[name]).pictures
            with chromium() as browser:
                for file, picture in pictures.items():
                    draw(browser, picture, FOLDER / file)
