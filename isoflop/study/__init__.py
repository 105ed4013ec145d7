"""Arms × budgets × seeds × tasks.

design.py holds the settings. plan.py makes jobs of them in two steps: search/ picks
the rates, and then grid.py expands the grid. runner.py runs the jobs, and results.py gathers them.
"""
