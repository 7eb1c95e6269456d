"""A page as Dash components."""

from collections.abc import Mapping, Sequence

from dash import dcc, html
from dash.development.base_component import Component

from widelimit._util.errors import MissingExtraError
from widelimit._util.extras import require_extra
from widelimit.views import theme
from widelimit.views.explorer.page import Choice, Page, Slider

NOT_FOUND = "No such page"
_BLANK = {"layout": {"xaxis": theme.HIDDEN, "yaxis": theme.HIDDEN}}


def frame() -> Component:
    """What stays while the pages change."""
    return html.Main([dcc.Store("address"), html.Div(id="page"), html.P(id="failure", role="alert")])


def contents(pages: Sequence[Page], page: Page | None, query: Mapping[str, str]) -> list[Component]:
    tabs = [_tab(f"{number}. {other.tab}", other, other is page) for number, other in enumerate(pages, 1)]
    navigation = html.Nav([html.B("widelimit"), *tabs])
    if page is None:
        return [navigation, html.H1(NOT_FOUND), html.P("The explorer has no page at this address. Choose one above.")]
    formulas = [dcc.Markdown(rf"$\displaystyle {formula}$", mathjax=True) for formula in page.formulas]
    introduction = [html.H1(page.title), html.P(page.text), html.Div(formulas, className="formulas")]
    return [navigation, html.Div([*introduction, *_workbench(page, query)], key=page.path)]


def _tab(text: str, page: Page, current: bool) -> Component:
    return html.A(text, href=f"/{page.path}", **{"aria-current": "page" if current else "false"})  # type: ignore[arg-type]


def _workbench(page: Page, query: Mapping[str, str]) -> list[Component]:
    if page.needs_torch:
        try:
            require_extra("torch", "torch")
        except MissingExtraError as error:
            return [html.P(f"This page trains networks in PyTorch. {error}", className="card", role="alert")]
    controls = [_control(f"{page.path}-{control.name}", control, option) for control, option in page.settings(query)]
    plots = [_plot(f"{page.path}-plot{at}", heading) for at, heading in enumerate(page.headings)]
    terms = [part for term, meaning in page.terms.items() for part in (html.Dt(term), html.Dd(meaning))]
    results = [
        html.Div([html.Progress(id="bar"), html.Label(id="work", htmlFor="bar")], className="progress"),
        html.P(id="finding", className="finding", role="status"),
        html.Div(plots, className="plots"),
    ]
    return [
        html.Div(controls, className="card controls"),
        html.Div(results, id="results", className="busy"),
        html.Dl(terms, className="card terms"),
    ]


def _plot(name: str, heading: str) -> Component:
    graph = dcc.Graph(name, figure=_BLANK, config=theme.CONFIG, style={"height": 380})  # type: ignore[arg-type]
    return html.Figure([html.H3(heading), graph], className="card")


def _control(name: str, control: Slider | Choice, option: str) -> Component:
    options = list(control.options)
    if isinstance(control, Choice):
        buttons = dcc.RadioItems(options, option, inline=True, id=name)
        return html.Fieldset([html.Legend(control.label), buttons], className="choice")
    # The slider holds a position among its options, so that they can be spaced by any rule.
    slider = dcc.Input(str(options.index(option)), type="range", min=0, max=len(options) - 1, step=1, id=name)
    label: list[str | Component] = [html.Label(control.label, htmlFor=name), " = ", html.B(id=f"{name}-value")]
    return html.Div([*label, slider], className="slider")
