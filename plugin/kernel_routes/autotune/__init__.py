"""What start-up tries on scratch layers: which kernels are right here, and which are fast."""
