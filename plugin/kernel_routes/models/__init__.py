"""One spec for each model family, which the server, the trainer and `explain` all read."""
