"""The explorer in a real browser, against formulas and against library calls made apart from the page."""

import signal
import socket
import subprocess
import sys
from urllib.request import ProxyHandler, build_opener

import numpy as np
import psutil
import pytest
import torch
from browser import (
    PHONE,
    announced,
    browser_for_tests,
    buttons,
    explorer,
    is_wider_than_its_window,
    plotted,
    watched_page,
    without,
)
from numpy.testing import assert_allclose
from playwright.sync_api import expect
from typer.testing import CliRunner

import widelimit as wl
from widelimit.cli.app import app
from widelimit.views.explorer import width
from widelimit.views.explorer.app import PAGES

WATCH_TITLES = """() => {
    window.titles = [];
    new MutationObserver(() => titles.push(document.title)).observe(document.querySelector("title"), {childList: true});
}"""

expect.set_options(timeout=60_000)
browser = pytest.fixture(browser_for_tests, scope="module")


@pytest.fixture(scope="module")
def address(browser):
    with explorer() as served:
        yield served


class Reader:
    """Works one page's controls, and waits for each redraw."""

    def __init__(self, tab, address, path, *, at=None):
        self.tab, self.path, self.moved = tab, path, set()
        tab.goto(address + (path if at is None else at))
        self.wait()

    def wait(self):
        self.tab.wait_for_function(
            """() => {
                const plots = [...document.querySelectorAll(".js-plotly-plot")];
                return plots.length && plots.every(plot => plot._fullData?.length && plot.data !== plot.seen)
                    && !document.querySelector(".busy");
            }""",
            timeout=60_000,
        )
        self.tab.eval_on_selector_all(".js-plotly-plot", "all => all.forEach(plot => plot.seen = plot.data)")

    def slide(self, name, *keys, to):
        for key in keys:
            self.tab.press(f"#{self.path}-{name}", key)
            self.wait()
        expect(self.tab.locator(f"#{self.path}-{name}-value")).to_have_text(to)
        self.moved.add(f"{self.path}-{name}")

    def choose(self, name, label):
        self.tab.locator(f"#{self.path}-{name}").get_by_text(label, exact=True).click()
        self.wait()
        self.moved.add(f"{self.path}-{name}")

    @property
    def finding(self):
        return self.tab.inner_text(".finding")

    @property
    def plots(self):
        return plotted(self.tab)

    @property
    def settings(self):
        """As the controls show them."""
        return self.tab.eval_on_selector_all(
            ".slider b, .choice :checked", "all => all.map(one => one.value ?? one.textContent)"
        )

    def assert_moved_every_control(self):
        assert self.moved == set(
            self.tab.eval_on_selector_all(".choice > div, .slider input", "all => all.map(one => one.id)")
        )


@pytest.fixture
def tab(browser, address):
    with watched_page(browser, address) as page:
        yield page


def trace(plot, name):
    return {key: np.array(value) for key, value in next(one for one in plot if one["name"] == name).items()}


def terms(tab):
    return dict(zip(tab.locator("dt").all_inner_texts(), tab.locator("dd").all_inner_texts(), strict=True))


def ridge_with_intercept(gram, cross, y, ridge):
    ones = np.ones((len(y), 1))
    system = np.block([[gram + ridge * np.eye(len(y)), ones], [ones.T, 0]])
    solution = np.linalg.solve(system, np.concatenate([y, 0 * y[:1]]))
    return cross @ solution[:-1] + solution[-1]


def test_kernel_ridge(tab, address):
    reader, (x, y) = Reader(tab, address, "ridge", at=""), wl.datasets.noisy_sine()

    def check(kernel, ridge):
        fit, (gram,) = reader.plots
        grid = trace(fit, "kernel ridge")["x"][:, None]
        for name, k in (("kernel ridge", kernel), ("linear ridge", lambda a, b: a @ b.T)):
            assert_allclose(trace(fit, name)["y"], ridge_with_intercept(k(x, x), k(grid, x), y, ridge), atol=1e-7)
        assert_allclose(gram["z"], kernel(x, x), atol=1e-12)
        assert_allclose(trace(fit, "data")["y"], y)
        gap = ridge_with_intercept(kernel(x, x), kernel(x, x), y, ridge) - np.sin(2 * x[:, 0])
        assert f"kernel ridge is {np.sqrt(np.mean(gap**2)):.3f} from" in reader.finding

    def rbf(sigma):
        return lambda a, b: np.exp(-((a - b.T) ** 2) / (2 * sigma**2))

    def erf(tangent):
        def kernel(a, b):
            cov, sizes = a @ b.T / 0.45**2 + 4, (1 + 2 * (a**2 / 0.45**2 + 4)) @ (1 + 2 * (b**2 / 0.45**2 + 4)).T
            return 2 / np.pi * np.arcsin(2 * cov / sizes**0.5) + tangent * cov * 4 / np.pi / (sizes - 4 * cov**2) ** 0.5

        return kernel

    check(rbf(0.4), 0.05)
    reader.slide("sigma", "ArrowRight", to="0.45")
    check(rbf(0.45), 0.05)
    reader.slide("ridge", "ArrowLeft", to="0.02")
    check(rbf(0.45), 0.02)
    for label in ("NNGP", "NTK"):
        reader.choose("kind", label)
        check(erf(label == "NTK"), 0.02)
    reader.assert_moved_every_control()


def test_convexity(tab, address):
    reader, x = Reader(tab, address, "convexity"), np.linspace(-2, 2, 5)
    y = 0.9 * np.tanh(0.8 * x)

    def check(a, b):
        function, surface = reader.plots
        curve, point, path = trace(function, "the network at θ"), trace(surface, "θ"), [np.array([a, b])]
        assert_allclose(curve["y"], b * np.tanh(a * curve["x"]), atol=1e-12)
        assert_allclose([*point["x"], *point["y"]], [a, b])
        assert f"The loss at θ is {np.mean((b * np.tanh(a * x) - y) ** 2):.3g}." in reader.finding
        for _ in range(100):
            hidden, weight = np.tanh(path[-1][0] * x), path[-1][1]
            path.append(
                path[-1] - 0.1 * 2 / 5 * np.array([weight * x * (1 - hidden**2), hidden]) @ (weight * hidden - y)
            )
        descent = trace(surface, "gradient descent")
        assert_allclose(np.column_stack([descent["x"], descent["y"]]), path, atol=1e-10)

    check(-1, 1.5)
    path = tab.locator("#convexity-plot1 .trace .js-line[style*='stroke-width: 3px']").bounding_box()
    assert min(path["width"], path["height"] / 3) > 40  # pixels: it opens far longer than the marks at its ends
    reader.slide("theta1", "Home", to="−2")
    check(-2, 1.5)
    reader.slide("theta2", "ArrowLeft", to="1.45")
    check(-2, 1.45)
    reader.assert_moved_every_control()

    # A drag asks for many redraws at once, and the last one must be the one that stays.
    entries = tab.evaluate("history.length")
    tab.hover("#convexity-theta1")
    tab.mouse.down()
    tab.mouse.move(1270, 300, steps=15)
    tab.mouse.up()
    expect(tab.locator("#convexity-theta1-value")).to_have_text("2")
    tab.wait_for_function("document.querySelectorAll('.js-plotly-plot')[1]._fullData.at(-2).x[0] === 2")
    reader.wait()
    check(2, 1.45)
    expect(tab).to_have_url(f"{address}convexity?theta1=2&theta2=1.45")
    assert tab.evaluate("history.length") == entries

    surface, mixed = reader.plots[1], -2 * np.mean(x * y)
    first, second = np.meshgrid(surface[0]["x"], surface[0]["y"])
    losses = np.mean((second[..., None] * np.tanh(first[..., None] * x) - y) ** 2, axis=-1)
    assert_allclose(surface[0]["z"], losses, atol=1e-12)
    assert (trace(surface, "saddle")["x"], trace(surface, "saddle")["y"]) == (0, 0)
    downhill = trace(surface, f"curvature −{-mixed:.3g}")
    assert_allclose(downhill["x"], downhill["y"])
    assert f"H = −{-mixed:.3g}" in reader.finding


def test_finite_against_infinite(tab, address):
    reader, (x, y) = Reader(tab, address, "width"), wl.datasets.noisy_sine(12)

    def check(net, steps, parametrization="ntk"):
        functions, (empirical,), (limit,) = reader.plots
        gram, mean = wl.Kernel(net, engine="reference")(x), trace(functions, "predicted mean")
        rate = 1 / (4 * np.linalg.eigvalsh(gram)[-1])
        expected = wl.Dynamics(net, x, y, rate=rate).predict(mean["x"][:, None], steps)
        assert_allclose(limit["z"], gram, atol=1e-10)
        assert_allclose(mean["y"], expected.mean, atol=1e-5)
        assert_allclose(trace(functions, "± 2 std")["y"][: len(mean["x"])], expected.mean + 2 * expected.std, atol=1e-4)

        modules = [wl.to_torch(net, 1, parametrization=parametrization, seed=seed).double() for seed in range(5)]
        if parametrization != "ntk":
            rate = 1 / (4 * max(np.linalg.eigvalsh(wl.empirical_ntk(module, x))[-1] for module in modules))
        drawn = [one["y"] for one in functions if one["name"] == "trained networks"]
        for module, curve in zip(modules, drawn, strict=True):
            for _ in range(steps):
                loss = (module(x)[:, 0] - torch.tensor(y)).square().sum() / 2
                for weight, slope in zip(
                    module.parameters(), torch.autograd.grad(loss, module.parameters()), strict=True
                ):
                    weight.data -= rate * slope
            assert_allclose(curve, module(mean["x"][:, None]).detach()[:, 0], atol=1e-3)
        kernel = wl.empirical_ntk(modules[0], x)
        assert_allclose(empirical["z"], kernel, atol=1e-3 * kernel.max())
        assert (
            f"is {np.linalg.norm(empirical['z'] - gram) / np.linalg.norm(gram):,.1%} from the limit" in reader.finding
        )
        inside = np.mean(np.abs(drawn - expected.mean) <= 2 * expected.std)
        assert float(reader.finding.partition("% of the points")[0]) == pytest.approx(100 * inside, abs=0.7)
        assert ("does not converge to this limit" in reader.finding) == (parametrization != "ntk")

    reader.slide("steps", *["ArrowLeft"] * 4, to="32")
    check(wl.mlp(1, activation=wl.Erf(), width=256, b_std=1), 32)
    reader.slide("width", "ArrowLeft", to="128")
    check(wl.mlp(1, activation=wl.Erf(), width=128, b_std=1), 32)
    reader.choose("depth", "2")
    check(wl.mlp(2, activation=wl.Erf(), width=128, b_std=1), 32)
    reader.choose("activation", "GELU")
    check(wl.mlp(2, activation=wl.Gelu(), width=128, b_std=1), 32)
    reader.choose("parametrization", "standard")
    check(wl.mlp(2, activation=wl.Gelu(), width=128, b_std=1), 32, "standard")
    reader.assert_moved_every_control()
    offered = tab.locator("#width-parametrization label").all_inner_texts()
    assert set(terms(tab)) >= {f"“{name.strip()}”" for name in offered}
    assert "95% of the points" in terms(tab)["Inside the band"]

    tab.press("#width-steps", "End")
    expect(tab.locator(".progress")).to_contain_text("of 4,096 steps")
    first_seen = tab.inner_text(".progress")
    expect(tab.locator(".progress")).not_to_have_text(first_seen)
    tab.get_by_role("link", name="Kernel ridge").click()  # leaving in the middle of training is no error
    expect(tab.locator(".finding")).to_contain_text("linear ridge")


def test_networks_that_diverge_are_left_out(monkeypatch):
    monkeypatch.setattr("widelimit.views.explorer.width._SHARE_OF_MAX_RATE", 100)
    while not hasattr(drawing := width.draw(5, 16, 2, wl.Relu(), "ntk"), "finding"):
        pass
    assert "5 of the 5 networks diverged" in drawing.finding
    assert "trained networks" not in [one.name for one in drawing.figures[0].data]


def test_modular_addition(tab, address):
    reader = Reader(tab, address, "addition")

    def check(kernel, p, unseen):
        (inputs,), (mass,), (gram,), (answers,) = reader.plots
        a, b = np.divmod(np.arange(p * p), p)
        x, sums = np.array(inputs["z"]), (a + b) % p
        assert np.array_equal(np.argwhere(x)[:, 1], np.column_stack([a, p + b]).ravel())
        seen = np.ravel(mass["z"]) > 0
        assert_allclose(np.ravel(mass["z"]), seen / (p * p - unseen))
        assert seen.sum() == p * p - unseen
        assert_allclose(gram["z"], kernel(x, x), atol=1e-7)
        outputs = ridge_with_intercept(kernel(x[seen], x[seen]), kernel(x, x[seen]), np.eye(p)[sums[seen]], 1e-6)
        assert_allclose(np.ravel(answers["z"]), outputs[np.arange(p * p), sums], atol=1e-5)
        for text, row in zip(np.ravel(answers["text"])[~seen], outputs[~seen], strict=True):
            assert text[0] == "✗"
            assert row[int(text[1:])] == pytest.approx(row.max(), abs=1e-5)
        assert (f"Of the {unseen} held-out pairs it gets 0 right" in reader.finding) == bool(unseen)
        assert ("it fails" in reader.finding) == bool(unseen)
        for pair in np.flatnonzero(~seen)[:1]:
            mark = np.ravel(answers["text"])[pair]
            assert (
                f"{mark} at a = {a[pair]}, b = {b[pair]} says that it answers {mark[1:]}, not {sums[pair]}."
                in reader.finding
            )

    ntk = wl.Kernel(wl.mlp(3), engine="reference")
    check(ntk, 7, 10)
    assert "answers 6" in terms(tab)["✗6"]
    reader.slide("p", "ArrowRight", to="8")
    check(ntk, 8, 13)
    reader.choose("kernel", "NNGP")
    check(wl.Kernel(wl.mlp(3), kind="nngp", engine="reference"), 8, 13)
    reader.choose("kernel", "RBF")
    reader.slide("percent", "Home", to="0")
    check(lambda a, b: np.exp(a @ b.T - 2), 8, 0)
    reader.assert_moved_every_control()


def test_solvers(tab, address):
    reader = Reader(tab, address, "solvers")

    def check(singular, ridge, block_size):
        rng = np.random.default_rng(0)
        x = rng.standard_normal((64, 4))[np.arange(64) % (48 if singular else 64)]
        gram, y = wl.Kernel(wl.mlp(2), engine="reference")(x), np.sin(2 * x[:, 0]) + 0.15 * rng.standard_normal(64)
        runs, (shown,) = reader.plots
        assert_allclose(shown["z"], gram)
        values, vectors = np.linalg.eigh(gram + ridge * np.eye(64))
        flow = trace(runs, "gradient flow")
        left = np.exp(-np.outer(flow["x"], values / values[-1])) * (vectors.T @ y)
        assert_allclose(flow["y"], np.linalg.norm(left, axis=1) / np.linalg.norm(y), atol=1e-8)
        for name, solver in (
            ("boosting", wl.Boosting(block_size, steps=8)),
            ("conjugate gradients", wl.ConjugateGradient(rank=0, steps=8)),
        ):
            with pytest.warns(UserWarning, match="did not converge"):
                assert_allclose(trace(runs, name)["y"][:8], wl.solve(gram, y, ridge=ridge, solver=solver).history)
        if singular and not ridge:  # the best fit gives two copies of an input the mean of their targets
            floor = np.linalg.norm(y[:16] - y[48:]) / np.sqrt(2) / np.linalg.norm(y)
            assert_allclose(trace(runs, "least possible")["y"], floor)
        else:
            assert len(runs) == 3
            assert max(trace(runs, name)["y"][-1] for name in ("boosting", "conjugate gradients")) < 1e-8

    check(False, 0, 16)
    reader.slide("block_size", "ArrowLeft", to="8")
    check(False, 0, 8)
    reader.choose("system", "singular")
    check(True, 0, 8)
    reader.slide("ridge", "ArrowRight", "ArrowRight", to="0.01")
    check(True, 0.01, 8)
    reader.assert_moved_every_control()


def test_a_slow_redraw_shows_a_bar_and_the_label_does_not_wait_for_it(tab, address):
    reader, held = Reader(tab, address, "ridge"), []
    tab.route("**/_drawing*", lambda route: held.append(route), times=1)
    expect(tab.locator(".progress")).to_be_hidden()
    tab.press("#ridge-sigma", "ArrowRight")
    expect(tab.get_by_role("progressbar", name="Computing…")).to_be_visible()
    tab.press("#ridge-sigma", "ArrowRight")
    expect(tab.locator("#ridge-sigma-value")).to_have_text("0.5")
    assert announced(tab, "slider") == [("slider", "σ", "0.5"), ("slider", "λ", "0.05")]
    held[0].continue_()
    reader.wait()
    expect(tab.locator(".progress")).to_be_hidden()


def test_the_address_keeps_the_settings(tab, address):
    reader = Reader(tab, address, "ridge", at="ridge?kind=NTK&sigma=1.5&ridge=0.0002")
    assert reader.settings == ["NTK", "1.5", "0.0002"]
    reader.slide("ridge", "ArrowRight", to="0.0005")
    reader.choose("kind", "RBF")
    expect(tab).to_have_url(link := f"{address}ridge?kind=RBF&sigma=1.5&ridge=0.0005")
    x, _ = wl.datasets.noisy_sine()

    def check(sigma, ridge):
        reader.wait()
        assert reader.settings == ["RBF", sigma, ridge]
        assert_allclose(reader.plots[1][0]["z"], np.exp(-((x - x.T) ** 2) / (2 * float(sigma) ** 2)), atol=1e-12)

    tab.reload()
    check("1.5", "0.0005")
    tab.get_by_role("link", name="Kernel ridge").click()  # the same page, at its start
    check("0.4", "0.05")
    tab.go_back()
    check("1.5", "0.0005")
    tab.get_by_role("link", name="Modular addition").click()
    reader.wait()
    tab.press("#addition-p", "Home")
    expect(tab).to_have_url(f"{address}addition?kernel=NTK&p=3&percent=20")
    reader.wait()
    tab.go_back()
    check("1.5", "0.0005")
    assert (tab.url, tab.title()) == (link, "Kernel ridge regression · widelimit")
    tab.go_forward()
    reader.wait()
    assert (reader.settings, len(reader.plots[1][0]["z"])) == (["NTK", "3", "20"], 3)


def test_a_hand_edited_address_gives_the_nearest_setting_or_else_the_start(tab, address):
    markup = "<img src=x onerror=alert(1)>"
    reader = Reader(tab, address, "width", at=f"width/?width=1e9&steps=5&depth={markup}&activation=relu&page=ridge&x")
    assert reader.settings == ["256", "4", "1", "ReLU", "ntk"]
    expect(tab).to_have_url(f"{address}width/?width=256&steps=4&depth=1&activation=ReLU&parametrization=ntk")
    assert "onerror" not in tab.content()


def test_every_setting_reads_back_from_an_address_and_nonsense_gives_the_start():
    for page in PAGES:
        for control, start in page.settings({}):
            assert [control.option(text) for text in control.options] == list(control.options)
            assert {control.option(text) for text in ("nan", "inf", "-1e999", "99999", "-3", "1,5", "\0")} == {start}


def test_a_document_arrives_with_its_title_and_an_unknown_address_says_so(browser, address):
    opener = build_opener(ProxyHandler({}))
    for path, page in {"": PAGES[0], **{page.path: page for page in PAGES}}.items():
        with opener.open(address + path) as response:
            assert f"<title>{page.title} · widelimit</title>" in response.read().decode()
    with watched_page(browser, address, expected="status of 404") as tab:
        assert tab.goto(f"{address}ridge/<img src=x onerror=alert(1)>").status == 404
        expect(tab.locator("h1")).to_have_text("No such page")
        assert tab.title() == "No such page · widelimit"
        tab.get_by_role("link", name="Solvers").click()
        expect(tab.locator(".finding")).to_contain_text("Conjugate gradients")


def test_a_failed_request_says_so_and_the_page_recovers(browser, address):
    with watched_page(browser, address, expected="Failed to load resource") as tab:
        reader, alert = Reader(tab, address, "ridge"), tab.get_by_role("alert")
        before = reader.finding
        tab.route("**/_drawing*", lambda route: route.fulfill(status=500))
        tab.press("#ridge-sigma", "End")
        expect(alert).to_contain_text("error 500")
        expect(tab.locator(".finding")).to_be_hidden()  # it is of the old settings
        expect(tab.get_by_text("Computing…")).to_be_hidden()
        tab.unroute("**/_drawing*")
        reader.wait()
        assert reader.finding != before
        expect(alert).to_be_empty()

        tab.context.set_offline(True)
        tab.get_by_role("link", name="Solvers").click()
        expect(alert).to_contain_text("does not answer")
        tab.context.set_offline(False)
        expect(tab.locator(".finding")).to_contain_text("Conjugate gradients")
        expect(alert).to_be_empty()


def test_every_page_is_linked_titled_announced_and_fits_a_phone(browser, address):
    with watched_page(browser, address, PHONE) as tab:
        reader, titles = Reader(tab, address, "solvers"), []
        tab.evaluate(WATCH_TITLES)
        for number, plots in enumerate([2, 2, 3, 4, 2]):
            tab.locator("nav a").nth(number).click()
            expect(tab.locator("nav a").nth(number)).to_have_attribute("aria-current", "page")
            reader.wait()
            expect(tab.locator(".formulas svg").first).to_be_visible()
            expect(tab.locator(".xtitle")).to_have_count(plots)
            expect(tab.locator(".ytitle")).to_have_count(plots)
            assert buttons(tab) == {"Download plot as a PNG", "Zoom", "Pan", "Reset axes"}
            assert not is_wider_than_its_window(tab)
            titles.append(f"{tab.inner_text('h1')} · widelimit")
            controls = announced(tab, "slider", "listbox", "radio")
            assert all(name for _, name, _ in controls)
            labels = [text.strip() for text in tab.locator(".slider").all_inner_texts()]
            assert [f"{name} = {value}" for role, name, value in controls if role == "slider"] == labels
        assert tab.evaluate("titles") == titles
        assert len(set(titles)) == 5


def test_without_pytorch_two_pages_say_so_and_the_others_work(browser):
    with explorer(without("torch")) as address, watched_page(browser, address) as tab:
        reader = Reader(tab, address, "ridge")
        assert reader.finding
        for path in ("convexity", "addition", "width", "solvers"):  # by the links, since a load takes seconds
            tab.click(f"nav a[href='/{path}']")
            expect(tab.locator("nav a[aria-current=page]")).to_have_attribute("href", f"/{path}")
            if path in ("convexity", "width"):
                expect(tab.locator("#page").get_by_role("alert")).to_contain_text('pip install ".[torch]"')
            else:
                reader.wait()
                assert reader.finding


def test_it_listens_on_this_machine_only_and_stops_quietly():
    command = [sys.executable, "-m", "widelimit", "explore", "--port", "0"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True) as server:
        try:
            address = server.stdout.readline().strip()
            sockets = psutil.Process(server.pid).net_connections()
            assert {f"http://{one.laddr.ip}:{one.laddr.port}/" for one in sockets} == {address}
            assert address.startswith("http://127.0.0.1:")
            with build_opener(ProxyHandler({})).open(address) as response:
                assert '"disable_version_check":true' in response.read().decode()
            server.send_signal(signal.SIGINT)
            assert server.communicate(timeout=60)[1].splitlines()[1:] == ["Stopped."]
        finally:
            server.kill()
    assert server.returncode == 130


def test_a_busy_port_is_one_line():
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        result = CliRunner().invoke(app, ["explore", "--port", str(port)])
    assert result.exit_code == 2
    assert result.output.startswith(f"Error: Cannot serve on port {port}: another program is using it.")
    assert result.output.count("\n") == 1
