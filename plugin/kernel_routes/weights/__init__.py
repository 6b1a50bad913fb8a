"""The weight store: stored forms, their updates, and freed originals. It knows no engine."""
