"""Users' files in, arrays out; preprocessing."""
