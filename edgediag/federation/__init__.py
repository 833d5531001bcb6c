"""Federated training of one teacher by several sites that do not share their recordings."""
