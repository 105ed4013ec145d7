"""Arms × budgets × seeds × tasks: the sweep, the plan, the runner and the results table."""
