"""What an operator sees: the page, the metrics and the log."""
