"""The measures of features.py. Each takes its arguments and yields lines of results."""
