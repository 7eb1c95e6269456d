"""How long the explorer takes to redraw after a move of each slider, in headless Chromium."""

import argparse
import statistics
import sys
import time
from pathlib import Path

import psutil
from measuring import print_header, print_row

from widelimit.views.explorer import addition, convexity, ridge
from widelimit.views.explorer.page import Slider

sys.path.append(str(Path(__file__).parent.parent / "tests"))
from browser import LAPTOP, chromium, explorer

GOAL_MS = 200

# From the key's own time stamp, through the server, to the end of the frame that shows the last of the new plots.
START_CLOCK = """label => {
    const old = label.textContent;
    let pressed, drawn;
    addEventListener("keydown", event => pressed = event.timeStamp, {capture: true, once: true});
    const plots = [...document.querySelectorAll(".js-plotly-plot")];
    const finish = () => requestAnimationFrame(() => setTimeout(() => drawn = performance.now()));
    plots.forEach(plot => plot.on("plotly_afterplot", finish));
    window.milliseconds = new Promise(resolve => {
        const quiet = setInterval(() => {
            if (label.textContent === old || !drawn || performance.now() - drawn < 200) return;
            clearInterval(quiet);
            plots.forEach(plot => plot.removeListener("plotly_afterplot", finish));
            resolve(drawn - pressed);
        }, 50);
    });
}"""


def redraw_times(tab, page, slider: Slider, moves: int) -> list[float]:
    """The slider goes up to its end and then down, a step at a time."""
    name, position, direction, times = f"#{page.path}-{slider.name}", slider.values.index(slider.start), 1, []
    tab.focus(name)
    for _ in range(moves):
        direction = direction if 0 <= position + direction < len(slider.values) else -direction
        position += direction
        tab.eval_on_selector(f"{name}-value", START_CLOCK)
        tab.keyboard.press("ArrowRight" if direction > 0 else "ArrowLeft")
        times.append(tab.evaluate("milliseconds"))
    return times


def seconds_of_other_programs() -> float:
    """Of processor time, since some fixed moment."""
    machine, own = psutil.cpu_times(), psutil.Process()
    ours = sum(sum(process.cpu_times()[:4]) for process in (own, *own.children(recursive=True)))
    return machine.user + machine.nice + machine.system - ours


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--moves", type=int, default=30, help="of each slider")
    moves = parser.parse_args().moves
    with explorer() as address, chromium() as browser:
        print(f"Chromium {browser.version}, {LAPTOP['width']}×{LAPTOP['height']}, {moves} moves of each slider")
        print_header(
            "Page", "Slider", "Median (ms)", "Slowest (ms)", f"Under {GOAL_MS} ms", "Cores busy with other work"
        )
        tab = browser.new_page(viewport=LAPTOP)
        for page in (ridge.PAGE, convexity.PAGE, addition.PAGE):
            for slider in (control for control in page.controls if isinstance(control, Slider)):
                tab.goto(address + page.path)
                tab.wait_for_selector(".finding:not(:empty)")
                tab.wait_for_timeout(1500)  # for the formulas
                start, others = time.perf_counter(), seconds_of_other_programs()
                times = redraw_times(tab, page, slider, moves)
                busy = max(0, seconds_of_other_programs() - others) / (time.perf_counter() - start)
                median, slowest = round(statistics.median(times)), round(max(times))
                quick = f"{sum(one < GOAL_MS for one in times)} of {moves}"
                print_row(page.tab, slider.label, median, slowest, quick, f"{busy:.1f}")


if __name__ == "__main__":
    main()
