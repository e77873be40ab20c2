"""Faults against real processes, judged by a ledger that Retinue does not write. `make chaos` runs it in full."""
