"""ELECTRA's replaced-token detection, its generators and its ablations."""
