"""Which kind of model a table's size allows."""

import logging
from typing import NamedTuple

from widelimit.auto.recipes import MOST_EXACT_SAMPLES
from widelimit.auto.table_search import FEWEST_MAPPED_ROWS
from widelimit.planning import fit

_log = logging.getLogger(__name__)
MOST_MAPPED_COLUMNS = 300
_MOST_AVERAGED_ROWS = 20_000  # for exact models
_BYTES_PER_ENTRY = 16  # the first model's triangle, and a member's with its factor in half of the memory


class TablePlan(NamedTuple):
    searched_rows: int = 0  # for its kernel
    averages: bool = False  # whether models of learned maps may join it
    is_large: bool = False  # whether they all have two stages, instead of being exact


def plan_table(rows: int, columns: int, memory: int, *, free: bool, ordered: bool) -> TablePlan:
    """It is `free` if the user has settled nothing about the kernel, the ridge or the solver."""
    searched = fit.plan_kernel_search(rows, memory)
    if not free or rows < FEWEST_MAPPED_ROWS:
        return TablePlan(searched)
    crowded = _BYTES_PER_ENTRY * rows**2 > memory
    obstacles = {
        "rows that have an order": ordered,
        f"more than {MOST_MAPPED_COLUMNS} encoded columns": columns > MOST_MAPPED_COLUMNS,
        "so little memory": searched < FEWEST_MAPPED_ROWS or (crowded and rows <= fit.LARGEST_RIDGE_SEARCH),
    }
    if found := [name for name, holds in obstacles.items() if holds]:
        _log.info("No maps of the columns are learned with %s.", found[0])
        return TablePlan(searched, False, rows > MOST_EXACT_SAMPLES)
    return TablePlan(searched, True, crowded or rows > _MOST_AVERAGED_ROWS)
