"""Figures, tables and PDF reports, drawn from the data that the studies return."""
