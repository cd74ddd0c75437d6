"""The ways to estimate tr f(A), and the checks that they share."""
