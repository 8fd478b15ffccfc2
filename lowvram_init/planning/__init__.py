"""Options and budgets in, a format and a place for every weight out."""
