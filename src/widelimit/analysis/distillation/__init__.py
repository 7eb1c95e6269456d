"""`distill`: a few synthetic samples that stand in for a data set."""
