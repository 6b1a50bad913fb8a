"""A model as a server would hold it, worked out from its config alone."""
