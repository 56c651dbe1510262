"""The command line: one module per command, and the only place where the two wings meet."""
