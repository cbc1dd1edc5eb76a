"""Findings and open questions in words. All views take their sentences from here."""
