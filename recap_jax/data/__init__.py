"""From sources of rows to the examples of each step."""
