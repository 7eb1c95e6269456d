"""From the argument `client` to a cluster."""

import asyncio
import atexit
import logging
import threading
from typing import TYPE_CHECKING

from widelimit._util.errors import ResourceError, WidelimitError
from widelimit._util.extras import require_extra
from widelimit._util.memory import Memory, budget
from widelimit._util.threads import interruptible

if TYPE_CHECKING:
    from distributed import Client

    from widelimit.cluster.dispatch import Cluster

_CONNECT_SECONDS = 5
_clients: dict[str, "Client"] = {}  # by address; a search over many models shares one connection
_connecting = threading.Lock()


def cluster_of(client: object, memory: Memory) -> "Cluster | None":
    """`client` is a Dask client, a scheduler's address or None."""
    if client is None:
        return None
    require_extra("dask", "distributed")
    from distributed import Client

    from widelimit.cluster.dispatch import Cluster

    if isinstance(client, str):
        client = _connected(client)
    if not isinstance(client, Client):
        raise WidelimitError(f"client must be a Dask Client or a scheduler's address, not {client!r:.80}.")
    if client.asynchronous:
        raise WidelimitError("client must not be asynchronous. Make it without asynchronous=True.")
    return Cluster(client, None if memory is None else budget(memory))


def _connected(address: str) -> "Client":
    from distributed import Client

    with _connecting:
        if address not in _clients or _clients[address].status != "running":
            interruptible(lambda: asyncio.run(_check_scheduler(address)))  # in a thread, as a notebook's has a loop
            _clients[address] = Client(address, timeout=_CONNECT_SECONDS, set_as_default=False)
            atexit.register(_close, _clients[address])
        return _clients[address]


async def _check_scheduler(address: str) -> None:
    """A client would wait for ever on a port that accepts it and says nothing, as the dashboard's does."""
    from distributed import Security, rpc

    remedy = "`dask scheduler` prints it, such as tcp://10.0.0.1:8786. The dashboard has another port."
    if not address.strip():
        raise WidelimitError(f"The scheduler's address is empty. {remedy}")
    try:
        async with rpc(address, connection_args=Security().get_connection_args("client")) as server:
            role = (await asyncio.wait_for(server.identity(), _CONNECT_SECONDS))["type"]
    except (ValueError, TypeError):
        raise WidelimitError(f"{address!r} is not a scheduler's address. {remedy}") from None
    except OSError:
        role = None
    if role != "Scheduler":
        raise ResourceError(f"No Dask scheduler answers at {address}. Check its address: {remedy}")


def _close(client: "Client") -> None:
    if client.status != "running":  # Dask would log a traceback for the attempt to reconnect that this cuts short
        logging.getLogger("distributed.client").setLevel(logging.CRITICAL)
    client.close()
