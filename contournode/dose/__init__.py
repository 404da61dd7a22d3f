"""The dose to structures: grids, DVHs, metrics and protocols. It needs neither a CT nor torch."""
