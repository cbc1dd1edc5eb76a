"""From readings to findings, with no clock and no I/O."""
