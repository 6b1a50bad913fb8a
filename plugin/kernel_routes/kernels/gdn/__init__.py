"""Launchers of the gated delta net."""
