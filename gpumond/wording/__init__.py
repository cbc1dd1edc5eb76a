"""Findings, advice and what could not be judged, in words."""
