"""From files, overrides and a saved run to a checked `Job`. Needs no torch."""
