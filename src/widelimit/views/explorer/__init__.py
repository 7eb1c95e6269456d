"""The pages of `widelimit explore`."""

from widelimit.core.extras import require_extra

require_extra("plot", "dash")
