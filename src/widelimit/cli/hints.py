"""What `fit` and `audit` suggest, and do not do unasked."""

from pathlib import Path

import numpy as np

from widelimit.cli.commands import command_line
from widelimit.cli.flags import Recipe
from widelimit.cli.output import say
from widelimit.data.request import Data, Request

_BACKBONE = "facebook/dinov2-small"
_FEW_PHOTOS, _SMALLEST_PHOTO = 5000, 24


def suggest_backbone(command: str, request: Request, output: Path | None, recipe: Recipe, data: Data) -> None:
    x = data.x
    if recipe.backbone is not None or not (isinstance(x, np.ndarray) and x.ndim == 4 and x.shape[3] == 3):
        return
    shown = x[:: max(1, len(x) // 20)]
    in_colour = x.dtype.kind in "uif" and 0 <= shown.min() <= shown.max() <= 255 and np.ptp(shown, axis=3).any()
    if in_colour and min(x.shape[1:3]) >= _SMALLEST_PHOTO and min(len(x), recipe.limit or len(x)) <= _FEW_PHOTOS:
        kept = {"target": request.target, "split": request.split}
        kept |= {name: vars(recipe)[name] for name in ("task", "limit", "seed", "flips", "augment")}
        flags = {name: value for name, value in kept.items() if value} | {
            "ignore": recipe.ignore,
            "backbone": _BACKBONE,
        }
        say("On a few photos, a pretrained model does far better. With the extra 'pretrained', this downloads one:")
        say(f"  {command_line(command, [request.path], flags, output)}")
