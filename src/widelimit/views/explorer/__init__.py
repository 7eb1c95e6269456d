"""The pages of `widelimit explore`."""

from widelimit._util.extras import require_extra

require_extra("plot", "dash")
