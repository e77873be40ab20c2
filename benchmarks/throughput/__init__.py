"""Retinue beside other Temporal agent runtimes. Run it with `make bench DATA=<folder> OUT=<file.json>`."""
