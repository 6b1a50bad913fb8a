"""What routes share: routed layers, where they meet each engine, and their fusion."""
