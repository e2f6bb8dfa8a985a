"""What selection knows of contractions: which operands to copy first, and what reading them in place costs."""
