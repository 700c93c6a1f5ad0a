"""The EM loop, its convergence criteria and its acceleration."""
