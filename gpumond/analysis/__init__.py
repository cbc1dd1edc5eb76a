"""Typed results, with no words: summaries, advice, jobs, fleets and comparisons."""
