"""MkDocs hooks that add to the pages of this folder: the README, the examples and the generated reference."""

import inspect
import json
import logging
import re
from collections.abc import Iterator
from pathlib import Path

from mkdocs.config.defaults import MkDocsConfig
from mkdocs.structure.files import File, Files

import widelimit as wl

ROOT = Path(__file__).parent.parent
ERRORS = "Errors and warnings"


def topics() -> Iterator[tuple[str, list[str]]]:
    """The rows of reference.md: a title, and the public names."""
    text = (ROOT / "docs/reference.md").read_text(encoding="utf-8")
    for names, title in re.findall(r"^\| (`.*`) \| \[(.*?)\]", text, re.MULTILINE):
        if public := [name for name in re.findall(r"`(\w+)`", names) if name in wl.__all__]:
            yield title.replace("`", ""), public
    yield ERRORS, re.findall(r"^\| `(\w+(?:Error|Warning))` \|", text, re.MULTILINE)


def address(title: str) -> str:
    return f"api/{'-'.join(re.findall(r'[a-z]+', title.lower()))}.md"


def entries(name: str, value: object) -> Iterator[str]:
    """Each is taken from the private module that defines it, and is shown under its public name."""
    if inspect.ismodule(value):
        yield f"## wl.{name} {{#{name}}}\n\n{inspect.getdoc(value)}\n"
        for member in value.__all__:
            yield from entries(f"{name}.{member}", getattr(value, member))
        return
    options = {"heading": f"wl.{name}", "toc_label": name, "heading_level": 2 + name.count(".")}
    if inspect.isclass(value) and wl.Activation in value.__mro__[1:]:
        options["filters"] = ["!."]  # its methods stand once, under Activation
    yield f"[](){{#{name}}}\n\n::: {value.__module__}.{value.__name__}\n    options: {json.dumps(options)}\n"


def on_config(config: MkDocsConfig) -> None:
    config.nav.insert(-1, {"Python names": [{title: address(title)} for title, _ in topics()]})


def on_files(files: Files, config: MkDocsConfig) -> None:
    pages = {"index.md": (ROOT / "README.md").read_text(encoding="utf-8").replace("](docs/", "](")}
    for title, names in topics():
        parts = (entry for name in names for entry in entries(name, getattr(wl, name)))
        pages[address(title)] = "\n".join([f"# {title}\n", *parts])
    for place, text in pages.items():
        files.append(File.generated(config, place, content=text))
    for path in (ROOT / "CITATION.cff", *ROOT.glob("examples/**/*.py")):
        files.append(File.generated(config, path.relative_to(ROOT).as_posix(), abs_src_path=str(path)))


def on_page_markdown(markdown: str, page: object, **_: object) -> str:
    if page.file.src_uri == "reference.md":
        for title, names in topics():
            markdown = re.sub(f"`({'|'.join(names)})`", rf"[`\1`]({address(title)}#\1)", markdown)
    return markdown.replace("../examples/", "examples/")  # the site has them one folder nearer


def on_page_content(html: str, page: object, **_: object) -> None:
    """A warning fails the strict build."""
    names = set(re.findall(r"(?<![\w)])_\w+", re.sub(r"<[^>]*>", " ", html))) - {"__call__", "__name__"}
    if names and page.file.src_uri.startswith("api/"):
        logging.getLogger("mkdocs.hooks").warning("%s shows private names: %s", page.file.src_uri, sorted(names))
