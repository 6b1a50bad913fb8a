"""Weight formats. Each is a registered subclass of `stored.StoredWeight`, with a device reader."""
