"""Records an engine's calls. Its entry point loads the hook module by name."""
