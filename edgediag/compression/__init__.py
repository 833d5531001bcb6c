"""Channel pruning, distillation, and the search for the fastest student that passes the guards."""
