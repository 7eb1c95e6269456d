"""`--group` and `--order`: the columns that say which rows a fit holds out together."""

from dataclasses import replace

import pandas as pd

from widelimit._util.errors import WidelimitError
from widelimit.cli.flags import Recipe
from widelimit.data.request import Data, Request
from widelimit.data.tables.spellings import caseless, positions


def with_their_columns(request: Request, recipe: Recipe) -> Request:
    """They are read even if they are ignored or the file's index. A group's values are names."""
    wanted = [name for name in (recipe.group, recipe.order) if name is not None]
    ignore = tuple(name for name in request.ignore if not _is_among(name, wanted))
    return replace(request, ignore=ignore, keep=(*request.keep, *wanted), groups=recipe.group)


def taken_out(request: Request, recipe: Recipe, data: Data) -> tuple[Data, pd.Series | None, pd.Series | None]:
    """The inputs, the groups and the order. New rows come from new groups, so theirs is no input unless it is kept."""
    if recipe.group is None and recipe.order is None:
        return data, None, None
    if not isinstance(frame := data.x, pd.DataFrame):
        raise request.problem("--group and --order name columns of a table, and it is none. Leave them out.")

    def column(flag: str, name: str | None) -> pd.Series | None:
        if name is not None and _is_among(name, [data.target or ""]):
            raise WidelimitError(f"{flag} names the target, '{data.target}'. Name another column.")
        return None if name is None else frame[request.find(name, list(frame.columns), f"column for {flag}")]

    groups, order = column("--group", recipe.group), column("--order", recipe.order)
    unused = {groups.name} if groups is not None and not _is_among(str(groups.name), recipe.keep) else set()
    unused |= {order.name} if order is not None and _is_among(str(order.name), recipe.ignore) else set()
    return data._replace(x=frame.drop(columns=list(unused))), groups, order


def ignored_columns(recipe: Recipe) -> tuple[tuple[str, str], ...]:
    """Those that the flags keep from the model, each with its flag."""
    flags = {name: "--order" if _is_among(name, [recipe.order or ""]) else "--ignore" for name in recipe.ignore or ()}
    if recipe.group is not None and not _is_among(recipe.group, recipe.keep):
        flags = {name: flag for name, flag in flags.items() if not _is_among(name, [recipe.group])}
        flags[recipe.group] = "--group"
    return tuple(flags.items())


def _is_among(name: str, names: list[str] | None) -> bool:
    return positions([name], names or [], caseless) != [-1]
