"""What `auto` chooses, and the models of memory and time that it shares with the planner."""
