"""What each process saw, and how a simulation reaches new processes. Needs no torch."""
