"""How a plan becomes kernel values."""
