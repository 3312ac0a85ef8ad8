"""What happens within a tick: schedules, turns, the game master and the director."""
