"""One HTML file that shows how a model does on labelled data."""
