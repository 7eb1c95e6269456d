"""Networks to and from JSON."""

import json
from dataclasses import MISSING, fields

from widelimit._util.checks import check_format
from widelimit._util.errors import FileFormatError, WidelimitError
from widelimit.networks import activations, containers, convolutions, exponentials, layers, pools, powers, smooth
from widelimit.networks.containers import DEEPEST_NESTING, Container
from widelimit.networks.layers import NEWER, Layer

_FORMAT = "widelimit-network"
_VERSION = 1


LAYER_TYPES: dict[str, type[Layer]] = {
    name: kind
    for module in (layers, convolutions, pools, containers, activations, exponentials, powers, smooth)
    for name, kind in vars(module).items()
    if isinstance(kind, type)
    and issubclass(kind, Layer)
    and kind.__module__ == module.__name__
    and not name.startswith("_")
    and kind not in (Layer, layers.Weighted, Container, activations.Elementwise)
}


def to_json(net: Layer) -> str:
    """The network as versioned JSON text.

    Args:
        net: A layer or a network. One that holds your own activation, or an `Elementwise`, is refused.

    Returns:
        The text, which `from_json` reads.

    Examples:
        >>> import json
        >>> import widelimit as wl
        >>> json.loads(wl.to_json(wl.Dense(8)))["network"]
        {'type': 'Dense', 'width': 8, 'w_std': 1.0, 'b_std': 0.0}
        >>> wl.from_json(wl.to_json(wl.myrtle(5))) == wl.myrtle(5)
        True
    """
    layers.check_layer("net", net)
    return json.dumps({"format": _FORMAT, "version": _VERSION, "network": _encode(net)}, indent=2)


def from_json(text: str | bytes) -> Layer:
    """The network that `to_json` wrote. Arguments that have defaults may be left out.

    Args:
        text: The JSON itself, and not a path.

    Returns:
        The layer or network.

    Raises:
        FileFormatError: If the text is not such a network. The message gives the place.

    Examples:
        >>> import widelimit as wl
        >>> wl.from_json('{"format": "widelimit-network", "version": 1, "network": {"type": "Dense", "width": 8}}')
        Dense(8)
    """
    if not isinstance(text, str | bytes):
        raise WidelimitError(f"from_json takes JSON text, not a {type(text).__name__}. For a file, pass its contents.")
    try:
        # As bytes, so that the parser also accepts a byte-order mark.
        document = json.loads(text.encode() if isinstance(text, str) else text, object_pairs_hook=_distinct_keys)
    except (ValueError, RecursionError) as error:
        raise FileFormatError(f"The network is not valid JSON: {error}.") from None
    check_format(document, _FORMAT, _VERSION, "The network JSON")
    return _decode(document.get("network"), "network", 0)


def _distinct_keys(pairs: list[tuple[str, object]]) -> dict[str, object]:
    result: dict[str, object] = {}
    for key, value in pairs:
        if key in result:
            raise ValueError(f'"{key}" is given twice in one object')
        result[key] = value
    return result


def _encode(layer: Layer) -> dict[str, object]:
    name = type(layer).__name__
    if LAYER_TYPES.get(name) is not type(layer):
        raise WidelimitError(
            f"A network with {name} cannot be saved, because it holds Python code. Use a built-in activation."
        )
    entry: dict[str, object] = {"type": name}
    for field in fields(layer):
        value = getattr(layer, field.name)
        if field.name == "layers":
            entry[field.name] = list(map(_encode, value))
        elif value != field.default or field.metadata != NEWER:
            entry[field.name] = _encode(value) if isinstance(value, Layer) else value
    return entry


def _decode(entry: object, place: str, depth: int) -> Layer:
    def problem(cause: object) -> FileFormatError:
        return FileFormatError(f"In the network JSON, at {place}: {cause}")

    name = entry.get("type") if isinstance(entry, dict) else None
    if not isinstance(entry, dict) or not isinstance(name, str) or name not in LAYER_TYPES:
        raise problem(
            f'a layer is an object whose "type" is one of {", ".join(LAYER_TYPES)}; found {name or entry!r:.60}.'
        )
    kind, arguments = LAYER_TYPES[name], {key: value for key, value in entry.items() if key != "type"}
    known = [field.name for field in fields(kind)]
    if unknown := [key for key in arguments if key not in known]:
        raise problem(f'{name} has no setting "{unknown[0]}". It has: {", ".join(known) or "none"}.')
    if missing := [field.name for field in fields(kind) if field.default is MISSING and field.name not in arguments]:
        raise problem(f'{name} needs "{missing[0]}".')
    if issubclass(kind, Container):
        if not isinstance(entry["layers"], list) or depth >= DEEPEST_NESTING:
            raise problem(f'"layers" must be a list, nested at most {DEEPEST_NESTING} deep.')
        parts = [_decode(part, f"{place}.layers[{at}]", depth + 1) for at, part in enumerate(entry["layers"])]
        shortcut = entry.get("shortcut")
        named = {} if shortcut is None else {"shortcut": _decode(shortcut, f"{place}.shortcut", depth + 1)}
    try:
        return kind(*parts, **named) if issubclass(kind, Container) else kind._from_settings(arguments)
    except WidelimitError as error:
        raise problem(error) from None
