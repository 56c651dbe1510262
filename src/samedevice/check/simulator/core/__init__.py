"""The path of one call: intercepted, judged, run on the CPU, and its result tagged."""
