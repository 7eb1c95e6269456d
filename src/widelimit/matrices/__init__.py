"""A Gram matrix wherever it lives: in memory, on disk, or computed again when it is needed."""
