"""Playing whole episodes outside training: to score an agent, film it or record it."""
