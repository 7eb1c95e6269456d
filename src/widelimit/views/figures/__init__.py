"""The functions of `wl.plot` that return a figure."""
