"""Plots, the report and the explorer. Only a call needs Plotly or Dash, except under `explorer`."""
