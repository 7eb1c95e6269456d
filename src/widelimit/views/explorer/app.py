"""The Dash app: each page's layout, and the one callback that redraws it."""

import threading
from typing import Any, cast

from dash import Dash, Input, Output, dcc, html, no_update
from dash.development.base_component import Component

from widelimit._util.errors import MissingExtraError
from widelimit._util.extras import require_extra
from widelimit.views import theme
from widelimit.views.explorer import addition, convexity, ridge, solvers, width
from widelimit.views.explorer.page import Choice, Page, Slider, Unfinished

PAGES = (ridge.PAGE, convexity.PAGE, width.PAGE, addition.PAGE, solvers.PAGE)
_BLANK = {"layout": {"xaxis": theme.HIDDEN, "yaxis": theme.HIDDEN}}
_drawing = threading.Lock()  # requests come in threads, and the pages keep networks in training between them


def build_app() -> Dash:
    app = Dash(
        __name__,
        title="widelimit explorer",
        update_title=None,
        serve_locally=True,
        include_assets_files=False,
        suppress_callback_exceptions=True,  # only one page's controls exist at a time
    )
    app.enable_dev_tools(debug=False, dev_tools_disable_version_check=True)
    style = theme.asset("shared.css") + theme.asset("explorer.css")
    index = app.index_string.replace("<html>", '<html lang="en">')
    app.index_string = index.replace("{%css%}", f"{{%css%}}<style>{style}</style>")
    app.layout = html.Main([dcc.Location(id="address"), html.Div(id="page")])
    app.callback(Output("page", "children"), Input("address", "pathname"))(_page_at)
    for page in PAGES:
        _connect(app, page)
    return app


def _page_at(path: str | None) -> list[Component]:
    page = next((page for page in PAGES if page.path == (path or "").strip("/")), PAGES[0])
    tabs = [
        dcc.Link(f"{number}. {other.tab}", href=f"/{other.path}", className="current" if other is page else "")
        for number, other in enumerate(PAGES, 1)
    ]
    formulas = [dcc.Markdown(rf"$\displaystyle {formula}$", mathjax=True) for formula in page.formulas]
    introduction = [html.H1(page.title), html.P(page.text), html.Div(formulas, className="formulas")]
    return [html.Nav([html.B("widelimit"), *tabs]), html.Div([*introduction, *_workbench(page)], key=page.path)]


def _workbench(page: Page) -> list[Component]:
    if page.needs_torch:
        try:
            require_extra("torch", "torch")
        except MissingExtraError as error:
            return [html.P(f"This page trains networks in PyTorch. {error}", className="card", role="alert")]
    plots = [_plot(f"{page.path}-plot{at}", heading) for at, heading in enumerate(page.headings)]
    return [
        html.Div([_control(page, control) for control in page.controls], className="card controls"),
        html.Div(
            [
                html.Div(id=f"{page.path}-progress", className="progress"),
                html.Div([html.Progress(), "Computing…"], id=f"{page.path}-waiting", className="waiting"),
                html.P(id=f"{page.path}-finding", className="finding", role="status"),
                html.Div(plots, className="plots"),
            ],
            className="results",
        ),
        dcc.Interval(f"{page.path}-again", interval=20, max_intervals=0),
    ]


def _plot(name: str, heading: str) -> Component:
    graph = dcc.Graph(name, figure=_BLANK, config=theme.CONFIG, style={"height": 380})  # type: ignore[arg-type]
    return html.Figure([html.H3(heading), graph], className="card")


def _control(page: Page, control: Slider | Choice) -> Component:
    name = f"{page.path}-{control.name}"
    if isinstance(control, Choice):
        labels = list(control.values)
        buttons = dcc.RadioItems(labels, labels[0], inline=True, id=name)
        return html.Fieldset([html.Legend(control.label), buttons], className="choice")
    # The slider holds a position in `values`, so that they can be spaced by any rule.
    start, last = control.values.index(control.start), len(control.values) - 1
    slider = dcc.Slider(0, last, 1, marks=None, value=start, updatemode="drag", allow_direct_input=False, id=name)
    label: list[str | Component] = [f"{control.label} = ", html.Output(_value_text(control.start), id=f"{name}-value")]
    return html.Fieldset([html.Legend(label), slider], className="slider")


def _value_text(value: float) -> str:
    return f"{value:g}".replace("-", "−")


def _connect(app: Dash, page: Page) -> None:
    sliders = [control.name for control in page.controls if isinstance(control, Slider)]

    @app.callback(
        output={
            "figures": [Output(f"{page.path}-plot{at}", "figure") for at in range(len(page.headings))],
            "labels": [Output(f"{page.path}-{name}-value", "children") for name in sliders],
            "finding": Output(f"{page.path}-finding", "children"),
            "progress": Output(f"{page.path}-progress", "children"),
            "calls": Output(f"{page.path}-again", "max_intervals"),
        },
        inputs={
            "settings": [Input(f"{page.path}-{control.name}", "value") for control in page.controls],
            "calls": Input(f"{page.path}-again", "n_intervals"),
        },
        running=[(Output(f"{page.path}-waiting", "className"), "waiting busy", "waiting")],
    )
    def redraw(settings: list[Any], calls: int | None) -> dict[str, object]:
        values = {one.name: one.values[setting] for one, setting in zip(page.controls, settings, strict=True)}
        with _drawing:
            result = page.draw(**values)
        labels = [_value_text(cast(float, values[name])) for name in sliders]
        if not isinstance(result, Unfinished):
            return {**result._asdict(), "labels": labels, "progress": None, "calls": no_update}
        bar = html.Progress(value=str(result.done), max=result.total)
        return {
            "figures": [no_update] * len(page.headings),
            "labels": labels,
            "finding": no_update,
            "progress": [bar, f"{result.work}: {result.done:,} of {result.total:,} steps"],
            "calls": (calls or 0) + 1,  # lets the interval fire once more
        }
