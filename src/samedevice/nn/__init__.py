"""The network that every algorithm trains, and the agent that acts with it."""
