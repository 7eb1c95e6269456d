"""From the argument `client` to a cluster."""

import atexit
import logging
from typing import TYPE_CHECKING, Any

from widelimit.core.errors import ResourceError, WidelimitError
from widelimit.core.extras import require_extra
from widelimit.core.memory import Memory, budget

if TYPE_CHECKING:
    from widelimit.matrices.cluster.dispatch import Cluster

_CONNECT_SECONDS = 5
_clients: dict[str, Any] = {}  # by address; a search over many models shares one connection


def cluster_of(client: Any, memory: Memory) -> "Cluster | None":
    """`client` is a Dask client, a scheduler's address or None."""
    if client is None:
        return None
    require_extra("dask", "distributed")
    from distributed import Client

    from widelimit.matrices.cluster.dispatch import Cluster

    if isinstance(client, str):
        client = _connected(client)
    if not isinstance(client, Client):
        raise WidelimitError(f"client must be a Dask Client or a scheduler's address, not {client!r:.80}.")
    if client.asynchronous:
        raise WidelimitError("client must not be asynchronous. Make it without asynchronous=True.")
    return Cluster(client, None if memory is None else budget(memory))


def _connected(address: str) -> Any:
    from distributed import Client

    if address not in _clients or _clients[address].status != "running":
        example = "It is printed by `dask scheduler`, and looks like tcp://10.0.0.1:8786."
        if not address.strip():  # Dask would start a cluster of its own
            raise WidelimitError(f"The scheduler's address is empty. {example}")
        try:
            _clients[address] = Client(address, timeout=_CONNECT_SECONDS, set_as_default=False)
        except (ValueError, TypeError):
            raise WidelimitError(f"{address!r} is not a scheduler's address. {example}") from None
        except OSError:
            raise ResourceError(f"No Dask scheduler answers at {address}. Check its address. {example}") from None
        atexit.register(_close, _clients[address])
    return _clients[address]


def _close(client: Any) -> None:
    if client.status != "running":  # Dask would log a traceback for the attempt to reconnect that this cuts short
        logging.getLogger("distributed").setLevel(logging.CRITICAL)
    client.close()
