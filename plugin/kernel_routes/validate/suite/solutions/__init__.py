"""Adapters to kernels. Each imports its kernel when called, since few machines have them all."""
