"""The command line: one module per command. Only here do training and the simulator meet."""
