"""What every process needs: settings, errors, budgets, tasks, logs and metrics."""
