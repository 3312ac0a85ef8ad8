"""Who acts when: simulations and their ticks."""
