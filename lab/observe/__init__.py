"""What the audit and the explorer share: one runner, what it observes, and the rules."""
