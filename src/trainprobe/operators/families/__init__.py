"""The entries of the operator table, by family. `entry.Op` explains the fields."""
