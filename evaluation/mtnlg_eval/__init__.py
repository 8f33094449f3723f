"""Scores a model on the tasks of the MT-NLG paper."""
