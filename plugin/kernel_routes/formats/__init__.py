"""Weight formats. A format is storage only: it never changes the order of summation."""
