"""Launchers for csrc/formats: packing, unpacking and looking rows up."""
