"""The measures of serving.py. Each takes its arguments and yields lines of results."""
