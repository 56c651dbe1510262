"""Keeping the user's files safe from a checked program. Needs only the standard library.

The program works on the real tree, so it sees its own writes. Just before it changes a file that
was already there, the original is renamed into a vault and the move is logged. Afterwards the log
is undone: by `check`, by a watchdog if that is killed, or else by the next command.
"""
