"""From work directories to a table, figures and one HTML page."""
