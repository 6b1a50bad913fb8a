"""Single layers of models that are too large to serve: a folder each, with a module per engine."""
