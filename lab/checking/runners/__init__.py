"""Each runner turns the plan of a run into its ledger."""
