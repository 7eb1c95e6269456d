"""Small random changes to images, which leave what they show alone. Patch layers learn to discount them."""

import numpy as np

from widelimit._util.pytorch import Tensor, functional, torch

# The largest changes. Those of sizes and of contrast are logarithms, and a cast is in standard deviations of a pixel.
_ZOOM, _STRETCH, _BLUR, _SATURATION, _CONTRAST, _CAST = 0.2, 0.1, 0.7, 0.8, 0.5, 0.3


def jittered(images: Tensor, rng: np.random.Generator) -> Tensor:
    """Of standardized float32 images."""

    def up_to(limit: float, channels: int = 1) -> Tensor:
        return torch.from_numpy(rng.uniform(-limit, limit, (len(images), channels, 1, 1)).astype(np.float32))

    x, zoom, stretch = images.permute(0, 3, 1, 2), up_to(_ZOOM), up_to(_STRETCH)
    sides = torch.cat([zoom + stretch, zoom - stretch], 1).exp().flatten(1)
    grid = functional.affine_grid(functional.pad(torch.diag_embed(sides), (0, 1)), list(x.shape), align_corners=False)
    x = functional.grid_sample(x, grid, mode="bicubic", padding_mode="reflection", align_corners=False)
    x = x.lerp(functional.avg_pool2d(functional.pad(x, (1, 1, 1, 1), "replicate"), 3, 1), up_to(_BLUR))
    x = x.lerp(x.mean(1, keepdim=True), up_to(_SATURATION)) * up_to(_CONTRAST).exp() + up_to(_CAST, x.shape[1])
    return x.permute(0, 2, 3, 1).contiguous()
