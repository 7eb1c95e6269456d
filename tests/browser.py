"""Headless Chromium, and the explorer as its users start it."""

import os
import shutil
import subprocess
import sys
from contextlib import contextmanager, suppress

import pytest
from playwright.sync_api import sync_playwright

NO_BROWSER = (
    "These tests need Chromium. Install it with `apt-get install chromium`, or with "
    "`.venv/bin/playwright install --with-deps chromium`."
)
LAPTOP, PHONE = {"width": 1280, "height": 800}, {"width": 375, "height": 740}

# Plotly keeps the arrays that it draws, decoded, in _fullData.
_READ_PLOTS = """() => [...document.querySelectorAll(".js-plotly-plot")].map(plot => plot._fullData.map(trace => {
    const plain = value => value?.map ? Array.from(value, plain) : value;
    const arrays = ["x", "y", "z", "text", "customdata"].map(key => [key, plain(trace[key])]);
    return {...Object.fromEntries(arrays), name: trace.name, bars: plain(trace.error_y?.array)};
}))"""


class NoBrowserError(RuntimeError):
    pass


@contextmanager
def chromium():
    """The one on the PATH, or else Playwright's own."""
    with sync_playwright() as playwright:
        found = filter(None, map(shutil.which, ("chromium", "chromium-browser", playwright.chromium.executable_path)))
        if (program := next(found, None)) is None:
            raise NoBrowserError(NO_BROWSER)
        browser = playwright.chromium.launch(executable_path=program, args=["--disable-gpu"])  # an emulated one is slow
        try:
            yield browser
        finally:
            browser.close()


def browser_for_tests():
    """The body of a fixture."""
    try:
        with chromium() as browser:
            yield browser
    except NoBrowserError as error:
        (pytest.fail if os.environ.get("WIDELIMIT_REQUIRE_BROWSER") else pytest.skip)(str(error))


@contextmanager
def watched_page(browser, home, viewport=LAPTOP, expected=None):
    """A tab that fails if the console shows an error, or if it asks for anything outside `home`, which is blocked.

    An error that contains the text `expected` is let pass.
    """
    page, problems = browser.new_page(viewport=viewport), []

    def refuse(route):
        problems.append(f"A request for {route.request.url}")
        route.abort()

    page.route(lambda address: not address.startswith(home), refuse)
    page.on("console", lambda message: message.type == "error" and problems.append(message.text))
    page.on("pageerror", lambda error: problems.append(str(error)))
    page.on("websocket", lambda socket: problems.append(f"A socket to {socket.url}"))
    page.on("dialog", lambda dialog: (problems.append(f"A dialog: {dialog.message}"), dialog.dismiss()))
    try:
        yield page
    finally:
        page.close()
    assert all(expected and expected in problem for problem in problems), problems


def plotted(page):
    """For each plot, its traces."""
    return page.evaluate(_READ_PLOTS)


def buttons(page):
    """The names of those that Plotly shows over a plot."""
    return set(page.eval_on_selector_all(".modebar-btn", "all => all.map(button => button.dataset.title)"))


def announced(page, *roles):
    """The role, the name and the value's text of such elements, from the tree that screen readers get."""
    found = []
    for node in page.context.new_cdp_session(page).send("Accessibility.getFullAXTree")["nodes"]:
        if (role := node.get("role", {}).get("value")) in roles:
            text = next((one["value"]["value"] for one in node["properties"] if one["name"] == "valuetext"), "")
            with suppress(UnicodeError):  # Chromium's protocol reads this one property's UTF-8 as Latin-1
                text = text.encode("latin-1").decode()
            found.append((role, node["name"]["value"], text))
    return found


def is_wider_than_its_window(page):
    return page.evaluate("document.documentElement.scrollWidth > innerWidth")


@contextmanager
def explorer(setup=""):
    """Yield the address of `widelimit explore`. `setup` is Python to run in its process first."""
    program = f"{setup}\nfrom widelimit.cli.app import main\nmain()"
    command = [sys.executable, "-c", program, "explore", "--port", "0"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as server:
        try:
            address = server.stdout.readline().strip()
            assert address.startswith("http://127.0.0.1:"), "The explorer did not start."
            yield address
        finally:
            server.kill()


def without(*packages):
    """Python after which the packages cannot be found, as if they were not installed."""
    return f"""
import importlib.machinery
find = importlib.machinery.PathFinder.find_spec
importlib.machinery.PathFinder.find_spec = lambda name, *rest: None if name in {packages} else find(name, *rest)
"""
