"""The parent processes that start the ranks, and name one that dies or hangs."""
