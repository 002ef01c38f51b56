"""The incident report: `summary` gathers it from a run's history, and `page` writes it as HTML."""
