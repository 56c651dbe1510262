"""Collecting and learning on Ray. Imported only when a run asks for it."""
