"""The policy, its encoders, memory and action distributions, the agent, and export."""
