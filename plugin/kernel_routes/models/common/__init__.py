"""What a family's spec can say, and what follows from a spec and a config."""
