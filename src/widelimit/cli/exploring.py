"""`widelimit explore`."""

import errno
import logging
import socket

from widelimit._util.errors import WidelimitError
from widelimit.cli.output import say

_HOST = "127.0.0.1"


def run_explore(port: int) -> None:
    from widelimit.views.explorer.app import build_app  # isort: skip  # first, since it names a missing extra
    from werkzeug.serving import make_server

    # Werkzeug would print its own advice and exit if it could not bind, so it gets a socket that is open already.
    try:
        listener = socket.create_server((_HOST, port))
    except OSError as error:
        cause = "another program is using it" if error.errno == errno.EADDRINUSE else error.strerror
        raise WidelimitError(
            f"Cannot serve on port {port}: {cause}. Choose another with --port, or any free one with --port 0."
        ) from None
    with listener:
        server = make_server(_HOST, port, build_app().server, threaded=True, fd=listener.fileno())
        logging.getLogger("werkzeug").setLevel(logging.WARNING)  # or each move of a slider prints a line
        print(f"http://{_HOST}:{listener.getsockname()[1]}/", flush=True)
        say("Open that address in a browser. Ctrl-C stops the explorer.")
        server.serve_forever()
    raise KeyboardInterrupt  # Werkzeug swallowed it, and nothing else ends the loop
