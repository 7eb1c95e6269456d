"""The Dash app. It answers an address with a page's layout or its drawing, and `explorer.js` asks for them."""

import json
import threading
from typing import Any

from dash import Dash, Input, Output
from flask import Response, abort, after_this_request, request
from plotly.io.json import to_json_plotly

from widelimit.views import theme
from widelimit.views.explorer import addition, convexity, layout, ridge, solvers, width
from widelimit.views.explorer.page import Page, Slider

PAGES = (ridge.PAGE, convexity.PAGE, width.PAGE, addition.PAGE, solvers.PAGE)
_drawing = threading.Lock()  # requests come in threads, and the pages keep networks in training between them


class _Explorer(Dash):
    def interpolate_index(self, *unnamed: str, **parts: str) -> Any:
        """Dash serves one document at every address. This gives it that address's title and status."""
        if (page := _page_at(request.path)) is None:
            after_this_request(_not_found)
        return super().interpolate_index(*unnamed, **parts | {"title": _title(page)})


def build_app() -> Dash:
    app = _Explorer(
        __name__,
        update_title=None,
        serve_locally=True,
        include_assets_files=False,
        suppress_callback_exceptions=True,  # only one page's controls exist at a time
    )
    app.enable_dev_tools(debug=False, dev_tools_disable_version_check=True)
    style, script = theme.asset("shared.css") + theme.asset("explorer.css"), theme.asset("explorer.js")
    index = app.index_string.replace("<html>", '<html lang="en">')
    app.index_string = index.replace("{%css%}", f"{{%css%}}<style>{style}</style><script>{script}</script>")
    app.layout = layout.frame()
    app.server.add_url_rule("/_layout", view_func=_layout)
    app.server.add_url_rule("/_drawing", view_func=_draw)
    app.clientside_callback("() => openPage()", Output("page", "children"), Input("address", "data"))
    for page in PAGES:
        _connect(app, page)
    return app


def _connect(app: Dash, page: Page) -> None:
    controls = [
        {"name": one.name, "label": one.label, "positions": list(one.options) if isinstance(one, Slider) else None}
        for one in page.controls
    ]
    app.clientside_callback(
        f"(...values) => followControls({json.dumps(page.path)}, {json.dumps(controls)}, values)",
        [Output(f"{page.path}-{one.name}-value", "children") for one in page.controls if isinstance(one, Slider)],
        [Input(f"{page.path}-{one.name}", "value") for one in page.controls],
    )


def _page_at(path: str) -> Page | None:
    return {"": PAGES[0], **{page.path: page for page in PAGES}}.get(path.strip("/"))


def _title(page: Page | None) -> str:
    return f"{page.title if page else layout.NOT_FOUND} · widelimit"


def _not_found(response: Response) -> Response:
    response.status_code = 404
    return response


def _layout() -> Response:
    page = _page_at(request.args["page"])
    return _json({"title": _title(page), "contents": layout.contents(PAGES, page, request.args)})


def _draw() -> Response:
    page = _page_at(request.args["page"]) or abort(404)
    values = {control.name: control.options[option] for control, option in page.settings(request.args)}
    with _drawing:
        result = page.draw(**values)
    return _json(result._asdict())


def _json(answer: dict[str, Any]) -> Response:
    return Response(to_json_plotly(answer), mimetype="application/json")
